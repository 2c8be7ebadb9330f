#pragma once

#include <span>
#include <string>

#include "runtime/base/settings.h"
#include "runtime/engine/negotiation/matcher.h"

namespace hvd {

// A stall shutdown waits this long, so that the launcher can read the flight recorders first.
inline constexpr std::chrono::milliseconds kTimeToBeObserved{500};

// Returns when the agent last held the time-outs for a breakpoint, which is `now` while it does.
// It reads a file, so call it only when a time-out is due.
Time last_hold(const std::string& hold_file, Time now);

struct StallReport {
  std::string text;
  bool fatal = false;  // The shutdown time has passed.
};

// Decides when a stall is reported, and words the report. It is pure, and is handed the time.
class StallInspector {
 public:
  explicit StallInspector(const Settings& settings);

  // Returns how long an operation waits before idle ranks get a wake-up, so that the set's first
  // rank learns of it. It is zero if stalls are not checked.
  [[nodiscard]] Duration wake_up_after() const {
    return std::min<Duration>(warning_ / 8, std::chrono::seconds(2));
  }

  // Returns when something that has waited since `since` is next due for a report.
  [[nodiscard]] Time due(Time since) const {
    if (since == kNever || warning_ == Duration::zero()) return kNever;
    since = std::max(since, held_at_);
    const Time warn_at = std::max(since, last_report_) + warning_;
    return shutdown_ == Duration::zero() ? warn_at : std::min(warn_at, since + shutdown_);
  }

  // Makes every wait count from that time at the earliest.
  void note_hold(Time held_at) { held_at_ = held_at; }

  // Call this when a report is due. `ranks` maps group ranks to the job's.
  StallReport report_unmatched(const Matcher& matcher, std::span<const int> ranks, Time now);
  // Reports ranks that do not answer at all, or that this node hears nothing from the others.
  StallReport report_silence(const std::vector<std::string>& silent, std::string_view waiting_for,
                             Time since, Time now);
  StallReport report_message(std::string_view rank, std::string_view waiting_for, Time since,
                             Time now);

 private:
  [[nodiscard]] bool is_fatal(Time since, Time now) const {
    return shutdown_ != Duration::zero() && now >= std::max(since, held_at_) + shutdown_;
  }

  Duration warning_;
  Duration shutdown_;
  Time last_report_{};
  Time held_at_{};
};

}  // namespace hvd
