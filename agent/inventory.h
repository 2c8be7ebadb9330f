// What is installed on this host, as the job's workers would find it.
#pragma once

#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

// Adds the conda and Python packages, and what environment markers ask about.
void list_packages(const ProcessSpec& process, pb::Prepared& report);

// Adds the same, and the facts and problems that `hvdrun check` shows.
void inspect_host(const ProcessSpec& process, pb::Prepared& report);

}  // namespace hvd
