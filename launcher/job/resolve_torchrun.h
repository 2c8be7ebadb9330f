#pragma once

#include "config/job_spec.h"

namespace hvd {

// Turns torchrun's options into hosts, slots and an endpoint, and refuses those that conflict.
void resolve_torchrun(JobSpec& spec, const Environment& environment);

}  // namespace hvd
