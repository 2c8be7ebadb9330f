// Asks NVIDIA's driver about this host's GPUs.
#pragma once

#include <string>
#include <vector>

#include "common/process.h"

namespace hvd {

inline constexpr const char* kVisibleGpus = "CUDA_VISIBLE_DEVICES";

struct Gpus {
  int count = 0;
  std::string driver;                      // "CUDA 12.4", or why there is none.
  bool driver_broken = false;              // The driver is there, but does not work.
  std::vector<std::string> pci_addresses;  // The known addresses, by ordinal.
};

// Returns the GPUs that a worker with this environment would see. The driver reads
// CUDA_VISIBLE_DEVICES itself and cannot be unloaded, so a short-lived hvdrun process asks it.
Gpus find_gpus(const Environment& environment);

inline constexpr const char* kGpuArgument = "--internal-gpus";
// The main function of that process, whose argument is kGpuArgument.
int print_gpus();

}  // namespace hvd
