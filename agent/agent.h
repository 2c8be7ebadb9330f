// The agent as a process that serves one job.
#pragma once

#include <string_view>

namespace hvd {

// Blocks until `from` has ended, or `to` takes no more.
void copy_until_closed(int from, int to);

// If `argument` is one of those that hvdrun starts itself with, plays that part and exits.
void run_internal_command(std::string_view argument);

}  // namespace hvd
