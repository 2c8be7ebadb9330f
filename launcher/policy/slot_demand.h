// What a job with --queue asks of each host, and when their offers let it start.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/job_spec.h"

namespace hvd {

class SlotDemand {
 public:
  struct Gpus {
    int count = 0;           // All that the host's agent has, or those that the job names.
    bool are_named = false;  // The job takes exactly these.
  };
  struct Offer {
    bool is_usable = false;  // Only an elastic job goes on waiting without a host.
    bool is_ready = false;   // The job can have all that it has asked for there.
    int free_gpus = 0;
  };

  // `gpus` is by host, as are the offers. This throws if the ranks cannot be placed.
  SlotDemand(const JobSpec& spec, std::vector<Gpus> gpus);

  // The most ranks that the job may place on the host.
  [[nodiscard]] int wanted(int host) const { return wanted_[host]; }
  // Says why no wait can bring an elastic job the slots to start with, or returns nothing.
  [[nodiscard]] std::string shortage(const std::vector<Offer>& offers) const;
  // If the job can start, returns the ranks to reserve for, by the hosts that it needs an agent on.
  [[nodiscard]] std::optional<std::map<int, int>> grant(const std::vector<Offer>& offers) const;

 private:
  // Whether the host's ranks follow from its free GPUs.
  [[nodiscard]] bool is_flexible(int host) const;
  [[nodiscard]] int offered(int host, const Offer& offer) const;
  [[nodiscard]] std::optional<std::map<int, int>> grant_static(
      const std::vector<Offer>& offers) const;

  const JobSpec& spec_;
  std::vector<Gpus> gpus_;
  std::vector<int> wanted_;
};

}  // namespace hvd
