// What libraries that open their own connections must be told about the network: NCCL, and
// torch.distributed. Hosts' names and interfaces' names mislead, so it is found by probing.
#pragma once

#include <vector>

#include "common/process.h"
#include "config/job_spec.h"
#include "launcher/cluster.h"
#include "launcher/placement.h"

namespace hvd {

// Variables by host, for workers that do not have them already.
std::vector<Environment> network_variables(Cluster& cluster, const JobSpec& spec,
                                           const Placement& placement);

// For a host that joins an elastic job, whose peers are not known yet: the interfaces that the user
// named, if any.
Environment unprobed_network_variables(const pb::Prepared& report);

// "host1 cannot connect to host2 (tried 10.0.0.2, port 40001)", and what to do about it.
Obstacle no_route(const std::string& from, const std::string& to, const pb::Listener& listener);

}  // namespace hvd
