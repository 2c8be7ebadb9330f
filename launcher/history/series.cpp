#include "launcher/history/series.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "common/io.h"
#include "common/strings.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/json.h"

namespace hvd {
namespace {

constexpr std::string_view kHeader = "{\"version\":1}\n";
constexpr float kUnknown = std::numeric_limits<float>::quiet_NaN();
// The more ranks a job has, the fewer intervals it keeps.
constexpr size_t kMaxRankIntervals = 65536;
constexpr size_t kMinIntervals = 16;
constexpr size_t kMaxIntervals = 1024;
constexpr std::chrono::seconds kAnswerTimeout{5};

std::string line_of(const Series::Interval& interval) {
  std::string line = Json{{"from", interval.from}, {"to", interval.to}}.dump();
  line.pop_back();
  for (size_t measure = 0; measure < Series::kKeys.size(); ++measure) {
    const std::vector<float>& values = interval.values[measure];
    if (std::ranges::none_of(values, [](float value) { return std::isfinite(value); })) continue;
    line += cat(",\"", Series::kKeys[measure], "\":[");
    for (const float value : values) {
      // The JSON library would write 17 digits.
      char digits[16];
      char* end = std::to_chars(digits, std::end(digits), value, std::chars_format::general, 3).ptr;
      (line += std::isfinite(value) ? std::string_view(digits, end) : "null") += ',';
    }
    line.back() = ']';
  }
  return line + "}\n";
}

Series::Interval interval_from(const Json& object) {
  Series::Interval interval{.from = object.at("from"), .to = object.at("to")};
  for (size_t measure = 0; measure < Series::kKeys.size(); ++measure) {
    for (const Json& value : object.value(Series::kKeys[measure], Json::array())) {
      interval.values[measure].push_back(value.is_null() ? kUnknown : value.get<float>());
    }
  }
  return interval;
}

}  // namespace

Series::Series(std::string_view text) {
  if (!text.starts_with(kHeader)) return;
  for (const std::string& line : split(trim(text.substr(kHeader.size())), '\n')) {
    try {
      add(interval_from(Json::parse(line)));
    } catch (const Json::exception&) {
      continue;
    }
  }
}

void Series::add(Interval interval) {
  const size_t ranks = std::max<size_t>(interval.values[kCpu].size(), 1);
  intervals_.push_back(std::move(interval));
  lines_.emplace_back();
  while (intervals_.size() > std::clamp(kMaxRankIntervals / ranks, kMinIntervals, kMaxIntervals)) {
    merge_shortest();
  }
}

// The newest quarter keeps its detail.
void Series::merge_shortest() {
  const auto span = [this](size_t first) {
    return intervals_[first + 1].to - intervals_[first].from;
  };
  size_t best = 0;
  for (size_t first = 1; first + 1 < intervals_.size() * 3 / 4; ++first) {
    if (span(first) < span(best)) best = first;
  }
  Interval& merged = intervals_[best];
  const Interval& next = intervals_[best + 1];
  const double length = merged.to - merged.from + next.to - next.from;
  const auto weight = static_cast<float>(length > 0 ? (next.to - next.from) / length : 1);
  for (size_t measure = 0; measure < kMeasures; ++measure) {
    std::vector<float>& values = merged.values[measure];
    const std::vector<float>& later = next.values[measure];
    values.resize(std::max(values.size(), later.size()), kUnknown);
    for (size_t rank = 0; rank < later.size(); ++rank) {
      if (std::isnan(later[rank])) continue;
      values[rank] =
          std::isnan(values[rank]) ? later[rank] : std::lerp(values[rank], later[rank], weight);
    }
  }
  merged.to = next.to;
  lines_[best].clear();
  const auto gone = static_cast<std::ptrdiff_t>(best + 1);
  intervals_.erase(intervals_.begin() + gone);
  lines_.erase(lines_.begin() + gone);
}

std::string Series::text() const {
  std::string text(kHeader);
  for (size_t i = 0; i < intervals_.size(); ++i) {
    if (lines_[i].empty()) lines_[i] = line_of(intervals_[i]);
    text += lines_[i];
  }
  return text;
}

std::string read_series(const StoredJob& job) {
  if (is_active(job.record)) {
    if (auto text = ControlClient(job.record).ask(request::kSeries, kAnswerTimeout)) return *text;
  }
  return text_if_readable(series_path(job.folder));
}

}  // namespace hvd
