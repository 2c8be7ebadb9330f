// Launches a job and sees it to its end.
#pragma once

#include <string>

#include "common/event_loop.h"
#include "config/job_spec.h"
#include "launcher/outcome.h"

namespace hvd {

// `call_directory` is that of launcher/call.h, or empty.
Outcome run_job(EventLoop& loop, const JobSpec& spec, const std::string& call_directory);

}  // namespace hvd
