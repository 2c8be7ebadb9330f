#include "launcher/history/log_reader.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "common/io.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/history/store.h"
#include "launcher/output/line_writer.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

// Polling also sees what another machine writes to a shared directory.
constexpr std::chrono::milliseconds kPollPeriod{100};
constexpr int kPollsPerRecord = 5;

class RankFilter {
 public:
  explicit RankFilter(const std::set<int>& ranks) : ranks_(ranks) {}

  std::string feed(const std::string& bytes) {
    if (ranks_.empty()) return bytes;
    std::string selected;
    for (const char c : bytes) {
      line_ += c;
      if (c != '\n' && c != '\r') continue;
      // A line end by itself is the second half of "\r\n".
      if (line_ != "\n") {
        wanted_ = line_.starts_with(kGapMark) || ranks_.contains(rank_of(line_).value_or(-1));
      }
      if (wanted_) selected += line_;
      line_.clear();
    }
    return selected;
  }

 private:
  const std::set<int>& ranks_;
  std::string line_;
  bool wanted_ = false;
};

using Notify = std::function<void(const std::string&)>;

void rewind_if_truncated(int file, const Notify& notify) {
  struct stat info{};
  if (::fstat(file, &info) != 0 || info.st_size >= ::lseek(file, 0, SEEK_CUR)) return;
  notify("output may be missing here, because its file was truncated");
  ::lseek(file, 0, SEEK_SET);
}

struct Position {
  int segment = 0;
  off_t offset = 0;
};

// Returns where the output of `since` or later begins, up to kIndexSeconds early.
Position find_start(const std::string& folder, double since) {
  Position end;
  for (const int segment : output_segments(folder)) {
    // The size is taken first, so that a line which comes meanwhile is not passed over.
    std::error_code error;
    const auto size = std::filesystem::file_size(output_path(folder, segment), error);
    end = {segment, error ? 0 : static_cast<off_t>(size)};
    const std::vector<std::string> numbers =
        split_words(text_if_readable(index_path(folder, segment)));
    // A running job is about to index its first line.
    if (numbers.empty() && end.offset > 0) {
      if (is_active(load_record(folder, Ranks::skip))) return {segment, 0};
      reject("--since: the job's output was kept without its times");
    }
    for (size_t i = 0; i + 1 < numbers.size(); i += 2) {
      const double time = parse_real(numbers[i]).value_or(0) / 1000;
      if (time + kIndexSeconds > since) return {segment, parse_integer(numbers[i + 1]).value_or(0)};
    }
  }
  return end;
}

void note_missing_end(const JobRecord& record, const Notify& notify) {
  if (!record.output_error.empty()) {
    notify("the end of the output is missing: " + record.output_error);
  } else if (record.state == "lost") {
    notify("the end of the output may be missing: " + record.report);
  }
}

}  // namespace

std::optional<int64_t> rank_of(std::string_view line) {
  if (line.starts_with("hvdrun:") || line.starts_with(' ')) return std::nullopt;
  const size_t open = line.find('[');
  const size_t close = line.find("]<std");
  if (open > close || close == std::string_view::npos) return std::nullopt;
  const std::optional<int64_t> rank = parse_integer(line.substr(open + 1, close - open - 1));
  return rank >= 0 ? rank : std::nullopt;
}

bool is_standard_output(std::string_view line) {
  return rank_of(line) && line.substr(line.find("]<std")).starts_with("]<stdout>");
}

void read_logs(const std::string& folder, const LogQuery& query,
               const std::function<void(std::string_view)>& print) {
  const Notify notify = query.notify ? query.notify : log_notice;
  RankFilter filter(query.ranks);
  const Position start = query.since ? find_start(folder, *query.since) : Position{};
  Fd file;
  JobRecord record;
  int segment = start.segment - 1;
  for (int polls = 0;;) {
    // The record and the list are read first, so that a segment which they show as ended is whole.
    if (polls % kPollsPerRecord == 0) record = load_record(folder, Ranks::skip);
    while (query.take_over && record.can_be_taken_over) {
      query.take_over();
      record = load_record(folder, Ranks::skip);
    }
    const bool ended = !query.follow || !is_active(record);
    const std::vector<int> segments = output_segments(folder);
    if (file) rewind_if_truncated(file.get(), notify);
    while (file) {
      const std::string bytes = read_some(file.get()).value_or("");
      if (bytes.empty()) break;
      print(filter.feed(bytes));
      if (query.has_enough && query.has_enough()) return;
    }
    const auto next = std::ranges::upper_bound(segments, segment);
    if (next != segments.end()) {
      file.reset(::open(output_path(folder, *next).c_str(), O_RDONLY | O_CLOEXEC));
      if (*next != segment + 1 || !file) {
        notify("output is missing here, because only its start and its end are kept");
      }
      segment = *next;
      if (file && segment == start.segment) ::lseek(file.get(), start.offset, SEEK_SET);
      continue;
    }
    if (query.on_caught_up) query.on_caught_up(record);
    if (ended) return note_missing_end(record, notify);
    std::this_thread::sleep_for(kPollPeriod);
    ++polls;
  }
}

}  // namespace hvd
