#pragma once

#include <optional>
#include <span>
#include <string>

#include "runtime/base/settings.h"
#include "runtime/engine/negotiation/matcher.h"

namespace hvd {

// Before a stall shutdown, for the launcher to read the rings while they still show the stall.
inline constexpr std::chrono::milliseconds kTimeToBeObserved{500};

struct StallReport {
  std::string text;
  bool fatal = false;  // The shutdown time has passed.
};

// Decides when a stall is reported, and words the report. Pure: it is handed the time.
class StallInspector {
 public:
  explicit StallInspector(const Settings& settings);

  // How long an operation waits before idle members are called to a round, so that the set's first
  // rank learns of it. Zero if stalls are not checked.
  [[nodiscard]] Duration wake_up_after() const;

  // When something that has waited since `since` is next due for a report.
  [[nodiscard]] Time due(Time since) const;

  // Call when due. `ranks` maps members to ranks.
  StallReport report_unmatched(const Matcher& matcher, std::span<const int> ranks, Time now);
  // For members that do not answer at all, or for a node that hears nothing from the others.
  StallReport report_silence(const std::vector<std::string>& silent, std::string_view waiting_for,
                             Time since, Time now);

 private:
  [[nodiscard]] bool is_fatal(Time since, Time now) const;

  Duration warning_;
  Duration shutdown_;
  Time last_report_{};
};

}  // namespace hvd
