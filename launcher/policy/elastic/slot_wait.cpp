#include "launcher/policy/elastic/slot_wait.h"

#include <utility>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/policy/policy.h"

namespace hvd {

SlotWait::Result SlotWait::check(const HostTable& hosts, Alarm& alarm, PolicyEffects& effects) {
  if (hosts.total_slots() >= slots_) {
    enough_since_ = std::min(enough_since_, alarm.now);
    const Seconds limit = hosts.total_slots() < expected_slots_ ? timeout_ : kMoreHostsWait;
    return {.is_over = !hosts.is_connecting() || alarm.is_due(enough_since_ + limit)};
  }
  enough_since_ = kNever;
  const std::string need = counted(slots_, "slot") + " to start";
  if (hosts.can_never_have(slots_, false)) return {true, need};
  if (alarm.is_due(began_ + timeout_)) return {true, cat(need, " within ", timeout_.count(), " s")};
  if (alarm.is_due(began_ + Policy::kExplainDelay) && !std::exchange(explained_, true)) {
    effects.notify("waiting", cat("waiting for ", need, "; ", hosts.total_slots(), " so far"));
  }
  return {};
}

}  // namespace hvd
