// One of several copies of hvdrun, each on its own node, which meet at an endpoint. The copy that
// listens there is the job's launcher. Each other one runs its node's workers for it.
#pragma once

#include "launcher/job/run.h"

namespace hvd {

// Every copy ends with the job's status.
Outcome run_node(EventLoop& loop, const Invocation& invocation,
                 std::optional<Detachment>& detachment);

}  // namespace hvd
