// Completes a job with what the command line and the job file leave to the environment.
#pragma once

#include "common/process.h"
#include "config/job_spec.h"

namespace hvd {

// Afterwards the job has a working directory, and either a discovery script or hosts and a way to
// reach them. An elastic job has its np and min_np.
void resolve_job(JobSpec& spec, const Environment& environment);

// The part of a resolved elastic job that concerns one host.
JobSpec resolve_added_host(JobSpec spec, Host host, const Environment& environment);

}  // namespace hvd
