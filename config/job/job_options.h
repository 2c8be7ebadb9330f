// Every option of a job, as one table. To add one, add a row to job_options.cpp and a field to
// JobSpec or Invocation, and run scripts/generate to update the schema and the docs.
#pragma once

#include "config/job/invocation.h"
#include "config/options/option.h"

namespace hvd {

inline constexpr const char* kElasticGroup = "Elastic jobs";
// The keys of this group are those of Horovod's --config-file.
inline constexpr const char* kSettingsGroup = "Settings for the workers";

// The rows set and format the fields of `invocation`.
Options job_options(Invocation& invocation);
// The same rows, for those who only read them. Their fields have the defaults.
const Options& default_job_options();

}  // namespace hvd
