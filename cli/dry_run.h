// `hvdrun --dry-run`, which contacts no other host.
#pragma once

#include <string>

#include "config/job_spec.h"

namespace hvd {

// Returns a job file, with the placement in comments at its head.
std::string dry_run_text(const JobSpec& spec);

}  // namespace hvd
