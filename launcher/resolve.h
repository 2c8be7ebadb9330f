// Completes a job with what the command line and the job file leave to its surroundings.
#pragma once

#include "common/process.h"
#include "config/job_spec.h"

namespace hvd {

// Afterwards it has hosts, a way to reach them, and a working directory.
void resolve_job(JobSpec& spec, const Environment& environment);

}  // namespace hvd
