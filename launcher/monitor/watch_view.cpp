#include "launcher/monitor/watch_view.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/monitor/formats.h"
#include "launcher/monitor/rank_groups.h"

namespace hvd {
namespace {

using Lines = std::vector<std::string>;
using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kLabelWidth = 19;
constexpr size_t kMaxStallLines = 6;
constexpr std::string_view kBars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

struct Chart {
  const char* label;
  Series::Measure measure;
  std::string (*text)(std::optional<double>);
};
constexpr Chart kCharts[] = {
    {"steps/s", Series::kStepRate, number_text}, {"waiting", Series::kWaiting, percent_text},
    {"CPU", Series::kCpu, percent_text},         {"memory", Series::kMemory, bytes_text},
    {"GPU", Series::kGpu, percent_text},         {"GPU memory", Series::kGpuMemory, bytes_text}};

class Mean {
 public:
  void add(std::optional<double> value, double weight = 1) {
    if (!value || !std::isfinite(*value)) return;
    sum_ += *value * weight;
    weight_ += weight;
  }
  [[nodiscard]] std::optional<double> value() const {
    return weight_ > 0 ? std::optional(sum_ / weight_) : std::nullopt;
  }

 private:
  double sum_ = 0;
  double weight_ = 0;
};

Lines lines_of(const std::string& text) {
  return text.empty() ? Lines() : split(text.substr(0, text.find_last_not_of('\n') + 1), '\n');
}

std::string padded(std::string text, size_t width) {
  text.resize(std::max(text.size(), width), ' ');
  return text;
}

// The columns of the charts, which cover the job's life.
struct TimeAxis {
  double from = 0;
  double to = 0;
  size_t columns = 1;

  [[nodiscard]] size_t column_of(double time) const {
    const auto count = static_cast<double>(columns);
    return static_cast<size_t>(
        std::clamp((time - from) / std::max(to - from, 1.0) * count, 0.0, count - 1));
  }
};

// Each bar is the mean over the ranks.
std::string sparkline(const Series& series, const Chart& chart, const TimeAxis& axis) {
  std::vector<Mean> columns(axis.columns);
  for (const Series::Interval& interval : series.intervals()) {
    Mean ranks;
    for (const float value : interval.values[chart.measure]) ranks.add(value);
    for (size_t i = axis.column_of(interval.from); i <= axis.column_of(interval.to); ++i) {
      columns[i].add(ranks.value());
    }
  }
  const std::optional<double> highest = std::ranges::max(columns, {}, &Mean::value).value();
  if (!highest) return "";
  std::string line = padded(cat(padded(chart.label, 10), " ", chart.text(highest)), kLabelWidth);
  for (const Mean& column : columns) {
    const double share = *highest > 0 ? std::max(column.value().value_or(0), 0.0) / *highest : 0;
    line += column.value() ? kBars[std::lround(share * (std::size(kBars) - 1))] : " ";
  }
  return line;
}

Lines charts(const WatchedJob& job, size_t width) {
  if (job.series.intervals().empty() || width < 2 * kLabelWidth + 22) return {};
  const TimeAxis axis{job.record.started, job.series.intervals().back().to, width - kLabelWidth};
  Lines lines{cat(padded("           HIGHEST", kLabelWidth),
                  padded(clock_text(axis.from), axis.columns - 19), clock_text(axis.to))};
  for (const Chart& chart : kCharts) {
    if (std::string line = sparkline(job.series, chart, axis); !line.empty()) lines.push_back(line);
  }
  std::string marks(axis.columns, ' ');
  for (const auto& [kind, mark] :
       {std::pair("straggler", '~'), {"stall", 'S'}, {"resize", 'R'}, {"failure", 'F'}}) {
    for (const Incident& each : job.record.incidents) {
      if (each.kind != kind) continue;
      for (size_t i = axis.column_of(each.time); i <= axis.column_of(each.time + each.duration);
           ++i)
        marks[i] = mark;
    }
  }
  if (!job.record.incidents.empty()) lines.push_back(padded("incidents", kLabelWidth) + marks);
  return lines;
}

// The means of some ranks of one host, and how much they need a look.
std::pair<int, std::vector<std::string>> row_of(const WatchedJob& job,
                                                const std::vector<int>& ranks) {
  std::map<std::string, int> states;
  std::array<Mean, Series::kMeasures> means;
  int concern = 0;
  for (const int number : ranks) {
    const JobRecord::Rank& recorded = job.record.ranks[number];
    const LiveView::Rank rank = job.live ? job.live->ranks.at(number) : LiveView::Rank();
    const std::string state = rank.straggler && rank.activity == "running"
                                  ? "straggler"
                                  : rank_state(job.record, job.live, number);
    ++states[one_line(state, 40)];
    const bool is_stalled = job.live && !job.live->stall.empty();
    if (state != (is_stalled ? "waiting" : "running") &&
        !(recorded.exit && recorded.exit->number() == 0))
      ++concern;
    const auto values = rank.measures();
    for (size_t i = 0; i < values.size(); ++i) means[i].add(values[i]);
  }
  std::vector<std::string> words;
  words.reserve(states.size());
  for (const auto& [state, count] : states)
    words.push_back(ranks.size() > 1 ? cat(count, ' ', state) : state);
  const std::string numbers = describe_ranks(ranks);
  std::vector<std::string> row{one_line(job.record.ranks[ranks[0]].host, 30),
                               numbers.substr(numbers.find(' ') + 1)};
  for (const Chart& chart : kCharts) row.push_back(chart.text(means[chart.measure].value()));
  row.push_back(join(words, ", "));
  return {concern, row};
}

// It has a row for each rank, else for each host, else for the hosts that most need a look.
Lines rank_table(const WatchedJob& job, size_t height) {
  if (job.record.ranks.empty() || height < 3) return {};
  std::vector<std::vector<int>> groups;
  std::map<std::string, size_t> group_of;
  const bool is_by_rank = job.record.ranks.size() < height;
  for (int rank = 0; rank < std::ssize(job.record.ranks); ++rank) {
    const std::string key = is_by_rank ? cat(rank) : job.record.ranks[rank].host;
    const auto [entry, is_new] = group_of.try_emplace(key, groups.size());
    (is_new ? groups.emplace_back() : groups[entry->second]).push_back(rank);
  }
  std::vector<std::pair<int, std::vector<std::string>>> found;
  found.reserve(groups.size());
  for (const std::vector<int>& ranks : groups) found.push_back(row_of(job, ranks));
  if (found.size() >= height) {
    std::ranges::stable_sort(found, std::greater(), [](const auto& each) { return each.first; });
    found.resize(height - 2);
  }
  Rows rows{{"HOST", "RANKS", "STEPS/S", "WAITING", "CPU", "MEMORY", "GPU", "GPU MEMORY", "STATE"}};
  for (auto& [concern, row] : found) rows.push_back(std::move(row));
  for (std::ptrdiff_t column = std::ssize(rows[0]) - 2; column > 1; --column) {
    if (std::any_of(rows.begin() + 1, rows.end(),
                    [&](const auto& row) { return row[column] != "-"; }))
      continue;
    for (auto& row : rows) row.erase(row.begin() + column);
  }
  Lines lines = lines_of(format_table(rows));
  if (found.size() < groups.size())
    lines.push_back(cat("and ", groups.size() - found.size(), " more hosts"));
  return lines;
}

// A long line goes on in the next, because its end often has the line of the script.
Lines wrapped(const Lines& lines, size_t width) {
  Lines result;
  for (std::string line : lines) {
    for (size_t cut = 0; line.size() > width &&
                         (cut = line.rfind(' ', width)) != std::string::npos && cut > width / 2;) {
      result.push_back(line.substr(0, cut));
      line = "   " + line.substr(cut);
    }
    result.push_back(line);
  }
  return result;
}

std::string cut_to(std::string line, size_t width) {
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  size_t characters = 0;
  line.erase(std::ranges::find_if(
                 line, [&](char c) { return (c & 0xc0) != 0x80 && ++characters > width; }),
             line.end());
  return line;
}

}  // namespace

std::vector<std::string> watch_screen(const WatchedJob& job, size_t width, size_t height) {
  const JobRecord& record = job.record;
  Lines screen = wrapped(
      {cat("Job ", record.id, record.name.empty() ? "" : cat(" (", one_line(record.name, 40), ')'),
           ": ", state_text(record), ", ", counted(record.size, "rank")),
       "Goodput: " + goodput_text(record)},
      width);
  const auto add = [&](const Lines& part) {
    if (!part.empty()) screen.emplace_back();
    screen.insert(screen.end(), part.begin(), part.end());
  };
  const auto room = [&](size_t kept) {
    return height - std::min(height, screen.size() + kept + 1);
  };
  if (record.state == "waiting" && !record.events.empty())
    add(wrapped({one_line(record.events.back().text)}, width));
  add(charts(job, width));
  add(wrapped(lines_of(incident_table(record, std::max<size_t>(3, height / 8))), width));
  Lines stall =
      lines_of(job.live ? job.live->stall.substr(0, job.live->stall.find("\nPython stacks")) : "");
  stall.resize(std::min({stall.size(), kMaxStallLines, room(4)}));
  add(stall);
  add(rank_table(job, room(height > 40 ? 6 : 0)));
  const auto shown = static_cast<std::ptrdiff_t>(std::min(job.last_output.size(), room(0)));
  add({job.last_output.end() - shown, job.last_output.end()});
  screen.resize(std::min(screen.size(), height));
  for (std::string& line : screen) line = cut_to(line, width);
  return screen;
}

}  // namespace hvd
