// Another launcher may start hvdrun once on each node. Each copy would run a job of its own, and
// all of them would write the same checkpoints.
#pragma once

#include "common/process.h"
#include "config/job/invocation.h"

namespace hvd {

// Throws, with what to type instead, if this launcher is one of several such copies. The job must
// still have the hosts that the user gave it.
void check_outer_launcher(const Invocation& invocation, const Environment& environment);

}  // namespace hvd
