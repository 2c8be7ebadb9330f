#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "runtime/gpu/device/memory_pool.h"
#include "runtime/gpu/device/ptx.h"
#include "runtime/gpu/device/scaling.h"

namespace hvd::gpu {

// The two stretches are the same or do not overlap.
struct Move {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  size_t bytes = 0;
};

// The type in which elements of `dtype` are scaled: their real type, or uint8 if they cannot be.
DType lane_of(DType dtype);

// Copies, scales and fills memory on one device, whose context must be current.
class Mover {
 public:
  // Loads the kernels and tries each on `stream`. If they fail, the Mover can only copy and fill.
  Mover(MemoryPool& device_memory, Stream stream);

  // Why it cannot scale, or "".
  [[nodiscard]] const std::string& problem() const { return problem_; }

  // Queues `to = scale.factor * from` for each of the moves, in no particular order. A factor of 1
  // needs no limit, and may ignore it.
  void move(std::vector<Move> moves, DType lane, Scale scale, Stream stream) const;

  // Fills the start of a block with the value that `op` ignores.
  static void fill_neutral(std::byte* block, size_t bytes, DType dtype, ReduceOp op, Stream stream);

 private:
  void launch(std::vector<Move> moves, DType lane, Scale scale, Stream stream) const;
  void try_kernel(DType lane, MemoryPool& device_memory, Stream stream) const;

  std::array<CUfunc_st*, kDTypeNames.size()> kernels_{};
  std::string problem_;
};

// Queues a copy within one device, or between it and the host.
void copy_async(void* to, const void* from, size_t bytes, Stream stream);

}  // namespace hvd::gpu
