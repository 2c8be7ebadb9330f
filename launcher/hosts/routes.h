// What libraries that open their own connections must be told about the network: NCCL, and
// torch.distributed. Hosts' names and interfaces' names mislead, so it is found by probing.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/process.h"
#include "config/job_spec.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/policy/placement.h"

namespace hvd {

inline constexpr const char* kNcclInterfaces = "NCCL_SOCKET_IFNAME";

// Hosts are probed by their two neighbours in a ring, so the work grows with the job.
class RingProbe {
 public:
  // `listening` are the hosts of `ring` that are to be probed.
  RingProbe(const HostPool& pool, const std::vector<int>& ring, const std::set<int>& listening);

  // By the host that probes them.
  [[nodiscard]] const std::vector<std::vector<int>>& targets() const { return targets_; }
  // Returns the targets that `host` could not reach.
  std::vector<int> take_answer(int host, const pb::Probed& answer);
  // The addresses that the most neighbours reached: a link to only one of them is not enough.
  // Nothing if no neighbour has answered.
  [[nodiscard]] std::optional<std::vector<pb::Address>> reachable(int host) const;

 private:
  struct Target {
    pb::Listener listener;
    std::vector<int> hits;  // By address.
    bool tried = false;
  };

  std::vector<std::vector<int>> targets_;
  std::map<int, Target> listening_;
};

// Variables by host, for workers that do not have them already.
std::vector<Environment> network_variables(HostPool& pool, const JobSpec& spec,
                                           const Placement& placement);

pb::Address loopback_address();

// The variable that confines NCCL to the interfaces of `addresses`. None without an address.
Environment nccl_variables(const std::vector<pb::Address>& addresses, const pb::Prepared& report);

// "host1 cannot connect to host2 (tried 10.0.0.2, port 40001)", and what to do about it.
HostError no_route(const std::string& from, const std::string& to, const pb::Listener& listener);

}  // namespace hvd
