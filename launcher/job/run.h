// Launches a job and sees it to its end.
#pragma once

#include "config/job/invocation.h"
#include "launcher/policy/outcome.h"

namespace hvd {

// The job must be resolved. With --detach this forks, and returns only in the background process.
Outcome run_job(const Invocation& invocation);

}  // namespace hvd
