// What the launcher can print without starting anything on another host.
#pragma once

#include <string>

#include "config/job_spec.h"

namespace hvd {

// The version of Horovod whose interface this is.
inline constexpr const char* kApiLevel = "0.28.1";

// A job file, with the placement in comments at its head.
std::string dry_run_text(const JobSpec& spec);

std::string check_build_text();

// For "bash" or "zsh".
std::string completion_script(const std::string& shell);

}  // namespace hvd
