// Asking NVIDIA's driver about this host's GPUs.
#pragma once

#include <string>
#include <vector>

#include "common/process.h"

namespace hvd {

inline constexpr const char* kVisibleGpus = "CUDA_VISIBLE_DEVICES";

struct Gpus {
  int count = 0;
  std::string driver;                      // "CUDA 12.4", or why there is none.
  bool trouble = false;                    // It is there, but does not work.
  std::vector<std::string> pci_addresses;  // By ordinal, as far as they are known.
};

// What a worker with this environment would see. The driver reads CUDA_VISIBLE_DEVICES itself and
// cannot be unloaded, so it is asked in a short-lived process: ours, with kGpuArgument.
Gpus find_gpus(const Environment& environment);

inline constexpr const char* kGpuArgument = "--internal-gpus";
// That process's main function.
int print_gpus();

}  // namespace hvd
