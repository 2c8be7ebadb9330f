// The standing agent. It only admits launchers and tracks reservations: each job gets a process of
// its own, the same agent that ssh would start, so no job can harm another or make this one grow.
#pragma once

#include <functional>
#include <string>

#include "config/agent/agent_file.h"

namespace hvd {

// Returns once it has drained. `read_spec` runs at the start, and again on each SIGHUP.
void run_daemon(std::function<AgentSpec()> read_spec, std::function<void(const std::string&)> log);

}  // namespace hvd
