#include "ui/series_summary.h"

#include <algorithm>
#include <cmath>

#include "launcher/history/json.h"

namespace hvd {
namespace {

Json spread_of(const std::vector<float>& by_rank, std::optional<size_t> chosen) {
  std::vector<std::pair<float, size_t>> known;
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    if (std::isfinite(by_rank[rank])) known.emplace_back(by_rank[rank], rank);
  }
  if (known.empty()) return {};
  std::ranges::sort(known);
  return {{"min", known.front().first},
          {"median", (known[(known.size() - 1) / 2].first + known[known.size() / 2].first) / 2},
          {"max", known.back().first},
          {"min_rank", known.front().second},
          {"max_rank", known.back().second},
          {"chosen", chosen && *chosen < by_rank.size() ? Json(by_rank[*chosen]) : Json()}};
}

Json means_of(const Series& series, size_t measure, const SeriesQuery& query) {
  struct Total {
    double sum = 0;
    double seconds = 0;
  };
  std::vector<Total> totals;
  for (const Series::Interval& interval : series.intervals()) {
    const std::vector<float>& by_rank = interval.values[measure];
    const double seconds = std::min(interval.to, query.to) - std::max(interval.from, query.from);
    if (seconds <= 0) continue;
    totals.resize(std::max(totals.size(), by_rank.size()));
    for (size_t rank = 0; rank < by_rank.size(); ++rank) {
      if (!std::isfinite(by_rank[rank])) continue;
      totals[rank].sum += by_rank[rank] * seconds;
      totals[rank].seconds += seconds;
    }
  }
  Json means = Json::array();
  for (const auto& [sum, seconds] : totals) {
    means.push_back(seconds > 0 ? Json(sum / seconds) : Json());
  }
  return means;
}

}  // namespace

std::string summarize_series(const Series& series, const SeriesQuery& query) {
  Json summary{{"intervals", Json::array()}, {"means", Json::object()}};
  for (const Series::Interval& interval : series.intervals()) {
    Json item{{"from", interval.from}, {"to", interval.to}};
    for (size_t measure = 0; measure < Series::kMeasures; ++measure) {
      item[Series::kKeys[measure]] = spread_of(interval.values[measure], query.rank);
    }
    summary["intervals"].push_back(std::move(item));
  }
  for (size_t measure = 0; measure < Series::kMeasures; ++measure) {
    Json means = means_of(series, measure, query);
    if (!means.empty()) summary["means"][Series::kKeys[measure]] = std::move(means);
  }
  return summary.dump();
}

}  // namespace hvd
