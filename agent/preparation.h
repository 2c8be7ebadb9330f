// Gets a host ready for a job, and finds what would stop it, before any worker starts.
#pragma once

#include "agent/cores.h"
#include "common/process.h"
#include "proto/control.pb.h"

namespace hvd {

// The variables before and after a conda environment or a venv was activated.
struct Activation {
  Environment before;
  Environment after;
};

struct Preparation {
  ProcessSpec process;  // What all of this host's workers have in common.
  pb::Prepared report;
  Processors processors;       // Those that the job may use.
  Cpus share;                  // Their CPUs, if a standing agent keeps the rest for other jobs.
  std::vector<Cpus> near_gpu;  // Each GPU's local CPUs by ordinal, if the GPUs were counted.
  bool is_python = false;
  bool is_wrapped = false;  // The program only has the name of a Python.
  Activation activation;
};

// The call may block for a long time. It does not throw: the report holds the problems.
// `last` is that of the job's last attempt, because conda takes longer than a whole warm restart.
Preparation prepare_host(const pb::Prepare& request, const Activation& last = {});

}  // namespace hvd
