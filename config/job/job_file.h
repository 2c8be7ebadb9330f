// Job files, and Horovod's --config-file, whose sections they share. config/job.schema.json
// describes the same keys.
#pragma once

#include <string>
#include <vector>

#include "config/job_spec.h"

namespace hvd {

// Both set in `spec` what the file has, and add to `notices` what the user should know.
void read_job_file(const std::string& path, JobSpec& spec, std::vector<std::string>& notices);
// As in Horovod, an unknown key is no error here.
void read_config_file(const std::string& path, JobSpec& spec, std::vector<std::string>& notices);

// A job file that describes `spec` from any directory.
std::string format_job_file(const JobSpec& spec);

}  // namespace hvd
