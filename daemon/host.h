// What a standing agent finds out about its host before it serves.
#pragma once

#include "common/fd.h"
#include "config/agent/agent_file.h"
#include "daemon/resource_pool.h"

namespace hvd {

// Returns a pool of the slots, GPUs and cores that the agent may give out, with none reserved.
ResourcePool make_resource_pool(const AgentSpec& spec);

// Returns a non-blocking socket.
Fd listen_at(const ListenAddress& address);
// Returns "10.1.0.5:7430", or ":7430" for every address.
std::string address_of(const Fd& listener);

}  // namespace hvd
