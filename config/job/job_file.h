// Job files, and Horovod's --config-file, whose sections they share. Their keys are those of
// job_options.cpp.
#pragma once

#include <string>

#include "config/job/invocation.h"

namespace hvd {

// Both readers set what the file has, and add notices of what the user should know.
void read_job_file(const std::string& path, Invocation& invocation);
// As in Horovod, an unknown key is no error here.
void read_config_file(const std::string& path, Invocation& invocation);

// Returns a job file that describes `spec` from any directory.
std::string format_job_file(const JobSpec& spec);

}  // namespace hvd
