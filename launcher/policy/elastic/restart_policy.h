// The policy of an elastic job whose script cannot follow a change of ranks. An attempt is a static
// job on the slots that there are at its start. It ends, with Outcome::resize, when they change.
#pragma once

#include "launcher/policy/elastic/elastic_policy.h"
#include "launcher/policy/static_policy.h"

namespace hvd {

class RestartPolicy final : public StaticPolicy {
 public:
  RestartPolicy(const ElasticPolicy::Options& options, PolicyEffects& effects, Seconds now,
                int expected_slots = 0);

  void hosts_listed(const std::vector<Host>& hosts) override { hosts_.list(hosts); }
  void host_ready(int host, int slots, int max_slots) override {
    hosts_.ready(host, slots, max_slots);
  }
  void host_released(int host, Seconds now) override { hosts_.disconnected(host, {}, now); }
  void host_is_slow(const std::string& name) override { hosts_.avoid(name); }
  [[nodiscard]] bool can_spare(int host) const override {
    return hosts_.slots_without(host) >= min_np_;
  }
  void host_draining(int host, Seconds now) override { hosts_.drain(host, now); }
  void agent_signalled(int host, int /*signal*/, Seconds now) override { hosts_.drain(host, now); }
  void host_lost(int host, const HostError& error, Seconds now) override;

 private:
  void adopt_workers(const Adoption& found, Seconds now) override {
    hosts_.adopt(found.hosts);
    StaticPolicy::adopt_workers(found, now);
  }
  void decide(Alarm& alarm) override;
  [[nodiscard]] bool is_ending() const override { return has_started() || stop_cause_; }

  [[nodiscard]] bool has_started() const { return generation_.placement.size() > 0; }
  [[nodiscard]] int ranks_on(int host) const;
  void begin(Alarm& alarm);
  void follow_hosts(Alarm& alarm);

  int min_np_;
  int max_np_;
  HostTable hosts_;
  SlotWait slot_wait_;
  Seconds spare_since_ = kNever;  // Since when there have been slots to grow into.
};

}  // namespace hvd
