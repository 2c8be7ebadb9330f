// The agent as a process that serves one job.
#pragma once

#include <csignal>
#include <string_view>

namespace hvd {

// Blocks until `from` has ended, or a write to `to` fails.
void copy_until_closed(int from, int to);

// A standing agent sends this to the agents of its jobs when it drains, and an elastic job then
// leaves the host. The signal is ignored by default, so it cannot end an agent that is starting.
inline constexpr int kDrainSignal = SIGURG;

// If `argument` is an --internal-* one, runs that command and exits.
void run_internal_command(std::string_view argument);

}  // namespace hvd
