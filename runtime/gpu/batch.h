#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/gpu/nccl/route.h"

namespace hvd::gpu {

// The operations of one set's round that stay on the device.
struct Batch {
  std::shared_ptr<const Route> route;
  std::vector<OperationPtr> operations;
  std::vector<Block> scratch;             // Held until the stream has reached `done`.
  std::shared_ptr<const CudaEvent> done;  // Null until everything is queued.
  bool agreed = true;                     // False while it is only launched ahead.

  // "rank 1 on host2, in allreduce.loss and 3 more"
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] bool inputs_are_ready() const;
  [[nodiscard]] bool result_is_taken() const;
  void record_wait(flight_recorder::Wait wait) const;
  // `error` may be null.
  void end(const Error* error) const;
};

using BatchPtr = std::shared_ptr<Batch>;

}  // namespace hvd::gpu
