// Activates a conda or virtual environment on this host.
#pragma once

#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

// Changes the process's variables as activation in a shell would. On failure it adds a problem.
bool activate_software(const pb::Prepare& request, ProcessSpec& process, pb::Prepared& report);

}  // namespace hvd
