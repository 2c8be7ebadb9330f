#pragma once

#include <string>

namespace hvd::gpu {

// What this process would use for GPU operations. Each text is a line for people to read: what was
// found, or why nothing was.
struct LibraryInfo {
  int version = 0;  // 0 if it was not found.
  std::string text;
};

// Initialises the driver, after which children that the process forks cannot use CUDA. A driver
// that sees no GPU counts as not found.
LibraryInfo find_driver();
LibraryInfo find_nccl();

}  // namespace hvd::gpu
