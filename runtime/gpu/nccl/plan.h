// Turns a round's operations into NCCL calls, and the copies around them.
//
// Small tensors of one kind are packed into a workspace and travel in one call. Large ones travel
// from and to where they are, as one group of calls. Every member must arrive at the same calls in
// the same groups, so these depend only on what was agreed, never on addresses or on who has
// joined.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/gpu/nccl/route.h"

namespace hvd::gpu {

// One tensor of an operation, in the memory of the device that communicates.
struct Tensor {
  const Operation* op = nullptr;
  size_t index = 0;
  const std::byte* input = nullptr;  // Both are null for a rank that has joined.
  std::byte* output = nullptr;
};

// The parts of a step run in the order in which they are listed.
struct PlanStep {
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
  Scale prescale;
  Scale postscale;

  std::vector<std::span<std::byte>> neutral;  // To be filled with what `op` ignores.
  std::vector<Copy> before;                   // Multiplied by prescale.
  std::vector<std::vector<NcclCall>> groups;
  std::vector<Copy> after;  // Multiplied by postscale.
};

// What a plan runs on.
class PlanRunner {
 public:
  virtual ~PlanRunner() = default;
  // Returns device memory for the next step only. The same memory is reused if it is large enough.
  virtual std::byte* workspace(size_t bytes) = 0;
  // Returns device memory that no other step uses.
  virtual std::byte* temporary(size_t bytes) = 0;
  virtual void run(PlanStep step) = 0;
};

// No operation may have a fallback reason on this route.
void run_plan(const Route& route, std::span<const Tensor> tensors, PlanRunner& runner);

}  // namespace hvd::gpu
