// Gets a host ready for a job, and finds what would stop it, before any worker starts.
#pragma once

#include "agent/cores.h"
#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

struct Preparation {
  ProcessSpec process;  // What all of this host's workers have in common.
  pb::Prepared report;
  Processors processors;
  std::vector<Cpus> near_gpu;  // Each GPU's local CPUs by ordinal, if the GPUs were counted.
  bool is_python = false;
};

// The call may block for a long time. It does not throw: the report holds the problems.
Preparation prepare_host(const pb::Prepare& request);

}  // namespace hvd
