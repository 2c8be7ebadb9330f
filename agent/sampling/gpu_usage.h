// Asks NVIDIA's management library which processes use this host's GPUs.
#pragma once

#include <sys/types.h>

#include <map>

#include "proto/sample.pb.h"

namespace hvd {

using GpuUsage = std::map<pid_t, pb::Usage::Gpu>;

// Returns, for each such process, the GPU on which it has the most memory. It is empty without the
// library. The call blocks, for seconds the first time, and for ever if the driver hangs.
GpuUsage read_gpu_usage();

}  // namespace hvd
