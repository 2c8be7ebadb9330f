// An agent cannot clean up after its own SIGKILL, and PR_SET_PDEATHSIG reaches only direct
// children. So a keeper stands over each worker: a subreaper that inherits the worker's orphans,
// and kills them all when its channel from the agent closes.
#pragma once

#include <sys/types.h>

#include "common/fd.h"
#include "common/process.h"

namespace hvd {

// The channel carries packets. To the keeper: an int, a signal for the worker's process group, or
// SIGKILL for its whole tree. From it: the worker's ExitStatus. It closes when the tree is gone.
struct Keeper {
  pid_t pid = 0;
  Fd channel;
};

// Forks a keeper, which starts `worker`.
Keeper start_keeper(const ProcessSpec& worker);

}  // namespace hvd
