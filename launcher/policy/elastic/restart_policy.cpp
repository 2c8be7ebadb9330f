#include "launcher/policy/elastic/restart_policy.h"

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

Outcome resize_for(std::string reason) {
  return {.status = kLauncherStatus, .report = std::move(reason), .resize = true};
}

}  // namespace

RestartPolicy::RestartPolicy(const ElasticPolicy::Options& options, PolicyEffects& effects,
                             Seconds now, int expected_slots)
    : StaticPolicy(options.grace_period, effects),
      min_np_(options.min_np),
      max_np_(options.max_np),
      hosts_(options.hosts, effects),
      slot_wait_(options.np, options.timeout, now, expected_slots) {}

void RestartPolicy::host_lost(int host, const HostError& error, Seconds now) {
  ranks_on(host) > 0 ? StaticPolicy::host_lost(host, error, now)
                     : hosts_.disconnected(host, error, now);
}

int RestartPolicy::ranks_on(int host) const {
  const std::vector<std::vector<int>>& ranks = generation_.placement.ranks_on;
  return host < std::ssize(ranks) ? static_cast<int>(ranks[host].size()) : 0;
}

void RestartPolicy::decide(Alarm& alarm) {
  if (!stop_cause_ && !over()) {
    std::vector<int> workers(hosts_.size());
    for (int host = 0; host < hosts_.size(); ++host) workers[host] = ranks_on(host);
    hosts_.update(alarm, min_np_, max_np_, workers);
    has_started() ? follow_hosts(alarm) : begin(alarm);
  }
  if (has_started()) StaticPolicy::decide(alarm);
}

void RestartPolicy::begin(Alarm& alarm) {
  const auto [is_over, unmet_need] = slot_wait_.check(hosts_, alarm, effects_);
  if (!unmet_need.empty()) {
    const HostError error = hosts_.shortage(unmet_need);
    return begin_stopping(
        {.status = error.status != 0 ? error.status : kLauncherStatus, .report = error.text});
  }
  if (!is_over) return;
  std::vector<std::string> names;
  std::vector<RankSlot> slots;
  for (int host = 0; host < hosts_.size(); ++host) {
    names.push_back(hosts_.name(host));
    for (int slot = 0; slot < hosts_.slots(host) && std::ssize(slots) < max_np_; ++slot) {
      slots.push_back({.host = host, .local_rank = slot});
    }
  }
  place(make_placement(std::move(names), std::move(slots)));
}

void RestartPolicy::follow_hosts(Alarm& alarm) {
  for (int host = 0; host < hosts_.size(); ++host) {
    if (ranks_on(host) > hosts_.slots(host))
      return end_attempt(resize_for(hosts_.reason_to_leave(host)), alarm.now);
  }
  const int possible = std::min(hosts_.total_slots(), max_np_);
  spare_since_ =
      possible > generation_.placement.size() ? std::min(spare_since_, alarm.now) : kNever;
  if (spare_since_ == kNever) return;
  // Hosts that come together cost one restart.
  if (hosts_.is_connecting() && !alarm.is_due(spare_since_ + SlotWait::kMoreHostsWait)) return;
  Outcome growth = resize_for(cat("its hosts now have ", counted(possible, "slot")));
  growth.expected_slots = possible;
  end_attempt(std::move(growth), alarm.now);
}

}  // namespace hvd
