#include "launcher/monitor/trace.h"

#include <algorithm>
#include <span>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/history/json.h"
#include "launcher/monitor/rank_groups.h"
#include "proto/debugging.h"

namespace hvd {
namespace {

using debugging::Record;

// An event takes at most this much besides its name and its arguments.
constexpr size_t kEventBytes = 80;
constexpr int64_t kMaxTime = INT64_MAX / 4;

std::string compact(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The range keeps sums and differences from overflowing.
int64_t number(const std::string& text) {
  return std::clamp<int64_t>(parse_integer(text).value_or(0), 0, kMaxTime);
}

std::string microseconds(int64_t nanoseconds) {
  return cat(nanoseconds / 1000, '.', cat(1000 + nanoseconds % 1000).substr(1));
}

std::string metadata(const char* name, int pid, size_t tid, const Json& arguments) {
  return cat(
      ",\n",
      compact({{"ph", "M"}, {"pid", pid}, {"tid", tid}, {"name", name}, {"args", arguments}}));
}

}  // namespace

Trace::Trace(size_t max_bytes, size_t ranks) : share_(max_bytes / 2 / std::max<size_t>(ranks, 1)) {}

void Trace::add(std::string_view answer) {
  is_complete_ = true;
  ProcessKey key;
  auto& [rank, host, worker] = key;
  for (const std::string& line : split(answer, '\n')) {
    const Fields fields = split(line, '\t');
    if (fields.size() < 2) continue;
    if (fields[0] == "host" && fields.size() == 6) {
      host = fields[1];
      add_host(fields);
    } else if (fields[0] == "silent") {
      is_complete_ = false;
      unfinished_hosts_.insert(fields[1]);
    } else if (fields[0] == "rank" && fields.size() == 3 && clocks_.contains(host)) {
      rank = static_cast<int>(number(fields[1]));
      worker = static_cast<int>(number(fields[2]));
      processes_.try_emplace(key);
    } else if (fields[0].size() == 1 && processes_.contains(key)) {
      add_record(key, fields);
    }
  }
}

void Trace::add_host(const Fields& fields) {
  clocks_[fields[1]].add(number(fields[2]), number(fields[3]), number(fields[4]));
  if (begin_ == 0) begin_ = number(fields[2]);
  end_ = std::max(end_, number(fields[4]));
  if (fields[5] == "1") {
    unfinished_hosts_.erase(fields[1]);
  } else {
    unfinished_hosts_.insert(fields[1]);
    is_complete_ = false;
  }
}

void Trace::add_record(const ProcessKey& key, const Fields& fields) {
  Process& process = processes_.at(key);
  const auto warn = [&](const std::string& text) { warnings_[text].insert(std::get<0>(key)); };
  const auto kind = static_cast<Record>(fields[0][0]);
  if (kind == Record::warning) return warn(fields[1]);
  if (fields.size() < 4) return;
  const bool is_sample = kind == Record::sample;
  if ((is_sample ? process.stack_bytes : process.collective_bytes) >= share_) {
    return warn(cat("the later ", is_sample ? "stacks" : "collectives",
                    " do not fit in the file; ask for fewer --seconds, or for some with --rank"));
  }
  is_sample ? add_sample(process, fields) : add_collective(process, fields);
}

void Trace::add_collective(Process& process, const Fields& fields) {
  Json arguments = Json::object();
  for (const std::string& detail : std::span(fields).subspan(4)) {
    const size_t sign = detail.find('=');
    arguments[detail.substr(0, sign)] = detail.substr(sign + 1);
  }
  const std::string text = cat(R"("cat":"collective","name":)", compact(fields[3]),
                               arguments.empty() ? "" : R"(,"args":)" + compact(arguments));
  process.collectives.push_back(
      {number(fields[1]), number(fields[2]), &*texts_.insert(text).first});
  process.collective_bytes += kEventBytes + text.size();
}

// A frame lasts from the first sample that has it until the first that does not.
void Trace::add_sample(Process& process, const Fields& fields) {
  const int64_t time = number(fields[1]);
  Thread& thread = process.threads[fields[2]];
  for (const size_t index : thread.stack) thread.slices[index].end = time;
  thread.stack.resize(std::min<size_t>(thread.stack.size(), number(fields[3])));
  for (const std::string& frame : std::span(fields).subspan(4)) {
    const std::string text = R"("cat":"python","name":)" + compact(frame);
    thread.stack.push_back(thread.slices.size());
    thread.slices.push_back({time, time, &*texts_.insert(text).first});
    process.stack_bytes += kEventBytes + text.size();
  }
  ++samples_;
}

Trace::Summary Trace::write(const std::function<void(std::string_view)>& out) {
  for (auto& [host, clock] : clocks_) clock.estimate();
  Summary summary{.samples = samples_,
                  .seconds = static_cast<double>(end_ - begin_) / 1e9,
                  .clocks = clocks_,
                  .warnings = warnings()};
  std::set<int> ranks;
  out(R"({"traceEvents":[)");
  int pid = 0;
  for (auto& [key, process] : processes_) {
    ++pid;
    out(std::string_view(events_of(pid, key, process)).substr(pid == 1 ? 1 : 0));
    ranks.insert(std::get<0>(key));
    summary.collectives += process.collectives.size();
  }
  out("\n]}\n");
  summary.ranks = ranks.size();
  return summary;
}

std::string Trace::events_of(int pid, const ProcessKey& key, Process& process) const {
  const auto& [rank, host, worker] = key;
  const HostClock& clock = clocks_.at(host);
  std::string text =
      metadata("process_name", pid, 0, {{"name", cat("rank ", rank, " on ", host)}}) +
      metadata("process_sort_index", pid, 0, {{"sort_index", pid}});
  // A thread's id must be unlike any other process's, and unlike the processes' own.
  size_t next_tid = size_t{10'000} * pid;
  const auto add_track = [&](const std::string& name) {
    text += metadata("thread_name", pid, ++next_tid, {{"name", name}});
    return next_tid;
  };
  const auto add_slice = [&](size_t tid, const Slice& slice) {
    const int64_t begin = std::max<int64_t>(clock.to_launcher(slice.begin) - begin_, 0);
    const int64_t end = std::max(clock.to_launcher(slice.end) - begin_, begin);
    text +=
        cat(",\n", R"({"ph":"X","pid":)", pid, R"(,"tid":)", tid, R"(,"ts":)", microseconds(begin),
            R"(,"dur":)", microseconds(end - begin), ',', *slice.text, '}');
  };
  // The slices of a track must nest, so collectives that overlap go on different ones.
  std::vector<std::pair<size_t, int64_t>> tracks;  // Each one's id, and when it is free.
  std::ranges::stable_sort(process.collectives, {}, &Slice::begin);
  for (const Slice& slice : process.collectives) {
    auto track = std::ranges::find_if(tracks, [&](auto each) { return each.second < slice.begin; });
    if (track == tracks.end()) {
      track = tracks.emplace(track, add_track(cat("collectives ", tracks.size() + 1)), 0);
    }
    track->second = std::max(slice.begin, slice.end);
    add_slice(track->first, slice);
  }
  for (const auto& [name, thread] : process.threads) {
    const size_t tid = add_track(name);
    for (const Slice& slice : thread.slices) {
      if (slice.end > slice.begin) add_slice(tid, slice);
    }
  }
  return text;
}

std::vector<std::string> Trace::warnings() {
  std::set<int> with_stacks;
  for (const auto& [key, process] : processes_) {
    if (!process.threads.empty()) with_stacks.insert(std::get<0>(key));
  }
  for (const auto& [key, process] : processes_) {
    if (with_stacks.contains(std::get<0>(key))) continue;
    warnings_
        ["there are no stacks, which need a Python that has called hvd.init() or "
         "init_process_group(), and is neither stopped nor holds the GIL all the time"]
            .insert(std::get<0>(key));
  }
  std::vector<std::string> all;
  all.reserve(warnings_.size() + 1);
  for (const auto& [text, ranks] : warnings_) {
    all.push_back(cat(describe_ranks({ranks.begin(), ranks.end()}), ": ", text));
  }
  if (!unfinished_hosts_.empty()) {
    all.push_back("the last records are missing from " +
                  some_of({unfinished_hosts_.begin(), unfinished_hosts_.end()}));
  }
  return all;
}

}  // namespace hvd
