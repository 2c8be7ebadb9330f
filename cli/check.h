// `hvdrun check`: everything that can be known of a job's hosts without starting it.
#pragma once

#include <string>

#include "common/event_loop.h"
#include "config/job_spec.h"

namespace hvd {

struct CheckResult {
  bool passed = true;  // There may still be warnings.
  std::string text;
};

CheckResult check_job(EventLoop& loop, const JobSpec& spec, bool json);

}  // namespace hvd
