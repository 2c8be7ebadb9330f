// The agent as a process that serves one job.
#pragma once

#include <csignal>
#include <string_view>

namespace hvd {

// Blocks until `from` has ended, or `to` takes no more.
void copy_until_closed(int from, int to);

// From a standing agent to the agents of its jobs: it is draining. An elastic job then leaves the
// host. It is ignored by default, so it cannot end an agent that is only just starting.
inline constexpr int kDrainSignal = SIGURG;

// If `argument` is one of those that hvdrun starts itself with, plays that part and exits.
void run_internal_command(std::string_view argument);

}  // namespace hvd
