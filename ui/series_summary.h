// Reduces a job's series, which have a value for every rank, to what a chart can show.
#pragma once

#include <limits>
#include <optional>
#include <string>

#include "launcher/history/series.h"

namespace hvd {

struct SeriesQuery {
  double from = 0;
  double to = std::numeric_limits<double>::infinity();
  std::optional<size_t> rank;
};

// Returns a JSON object with two members. `intervals` has
// `from`, `to` and, for each measure, null or its `min`, `median`, `max`, `min_rank`,
// `max_rank` and the `chosen` rank's value. `means` has, for each measure, every rank's mean
// between the query's times.
std::string summarize_series(const Series& series, const SeriesQuery& query);

}  // namespace hvd
