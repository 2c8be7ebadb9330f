// One screen of `hvdrun status --watch`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/history/series.h"
#include "launcher/monitor/status_view.h"

namespace hvd {

struct WatchedJob {
  JobRecord record;
  std::optional<LiveView> live;
  Series series;
  std::vector<std::string> last_output;
};

// Returns at most `height` lines of at most `width` characters, however many ranks the job has.
std::vector<std::string> watch_screen(const WatchedJob& job, size_t width, size_t height);

}  // namespace hvd
