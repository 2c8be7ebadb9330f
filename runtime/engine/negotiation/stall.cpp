#include "runtime/engine/negotiation/stall.h"

#include <cstring>
#include <map>
#include <set>

#include "common/io.h"
#include "common/text.h"

namespace hvd {
namespace {

constexpr size_t kMaxNames = 6;
constexpr std::string_view kShutdown = " The stall shutdown time has passed, so all ranks stop.";

}  // namespace

Time last_hold(const std::string& hold_file, Time now) {
  const std::string bytes = text_if_readable(hold_file);
  int64_t time = 0;
  if (bytes.size() == sizeof time) std::memcpy(&time, bytes.data(), sizeof time);
  return std::min(Time(std::chrono::nanoseconds(time)), now);
}

// As in Horovod, a shutdown time below the warning time is ignored.
StallInspector::StallInspector(const Settings& settings)
    : warning_(settings.stall_warning),
      shutdown_(settings.stall_shutdown >= warning_ ? settings.stall_shutdown : Duration::zero()) {}

StallReport StallInspector::report_unmatched(const Matcher& matcher, std::span<const int> ranks,
                                             Time now) {
  struct Absence {
    std::set<std::string_view> names;
    bool fatal = false;
  };
  std::map<int, Absence> by_rank;
  StallReport report;
  for (const Unmatched& operation : matcher.unmatched_before(now - warning_)) {
    for (const int group_rank : operation.missing) {
      Absence& absence = by_rank[ranks[group_rank]];
      absence.names.insert(operation.name);
      if (is_fatal(operation.since, now)) absence.fatal = report.fatal = true;
    }
  }
  report.text = cat("Some ranks have waited ", whole_seconds(now - matcher.oldest_unmatched()),
                    " s for operations that others have not submitted. Those may be slow, have "
                    "taken another branch, or use other names.",
                    report.fatal ? kShutdown : "", "\nMissing ranks:");
  for (const auto& [rank, absence] : by_rank) {
    std::vector<std::string_view> names(absence.names.begin(), absence.names.end());
    names.resize(std::min(names.size(), kMaxNames));
    report.text += cat('\n', rank, absence.fatal ? "!" : "", ": [", join(names),
                       absence.names.size() > kMaxNames ? " ...]" : "]");
  }
  last_report_ = now;
  return report;
}

StallReport StallInspector::report_silence(const std::vector<std::string>& silent,
                                           std::string_view waiting_for, Time since, Time now) {
  last_report_ = now;
  const bool fatal = is_fatal(since, now);
  return {cat("'", waiting_for, "' has waited ", whole_seconds(now - since),
              " s for an answer from ", silent.empty() ? "another host" : join(silent),
              ". A process may be stopped, or a host frozen or cut off.", fatal ? kShutdown : ""),
          fatal};
}

StallReport StallInspector::report_message(std::string_view rank, std::string_view waiting_for,
                                           Time since, Time now) {
  last_report_ = now;
  const bool fatal = is_fatal(since, now);
  return {cat(rank, " has waited ", whole_seconds(now - since), " s for '", waiting_for,
              "'. The other rank may be slow, have taken another branch, or use another tag.",
              fatal ? kShutdown : ""),
          fatal};
}

}  // namespace hvd
