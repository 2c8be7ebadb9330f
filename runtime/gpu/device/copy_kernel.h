#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "runtime/gpu/device/memory_pool.h"
#include "runtime/gpu/device/ptx.h"
#include "runtime/gpu/device/scaling.h"

namespace hvd::gpu {

// The source and the destination are the same, or do not overlap.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  size_t bytes = 0;
};

// Returns the real type in which `dtype` is scaled, or uint8 if it cannot be.
DType scalar_type_of(DType dtype);

// Copies, scales and fills memory on one device, whose context must be current.
class CopyKernel {
 public:
  // Loads the kernels and tries each on `stream`. If they fail, the CopyKernel can only copy and
  // fill.
  CopyKernel(MemoryPool& device_memory, Stream stream);

  // Returns why it cannot scale, or "".
  [[nodiscard]] const std::string& problem() const { return problem_; }

  // Queues `to = scale.factor * from` for each of the copies, in no particular order. A factor of 1
  // needs no limit, and may ignore it.
  void run(std::vector<Copy> copies, DType scalar_type, Scale scale, Stream stream) const;

  // Fills the start of a block with the value that `op` ignores.
  static void fill_neutral(std::byte* block, size_t bytes, DType dtype, ReduceOp op, Stream stream);

 private:
  void launch(std::vector<Copy> copies, DType scalar_type, Scale scale, Stream stream) const;
  void try_kernel(DType scalar_type, MemoryPool& device_memory, Stream stream) const;

  std::array<CUfunc_st*, kDTypeNames.size()> kernels_{};
  std::string problem_;
};

// Queues a copy within one device, or between it and the host.
void copy_async(void* to, const void* from, size_t bytes, Stream stream);

}  // namespace hvd::gpu
