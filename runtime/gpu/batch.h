#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/gpu/nccl/route.h"
#include "runtime/gpu/work.h"

namespace hvd::gpu {

// The operations of one set's round that stay on the device.
struct Batch {
  std::shared_ptr<const Route> route;
  std::vector<OperationPtr> operations;
  std::vector<Block> scratch;             // Held until the stream has reached `done`.
  std::shared_ptr<const CudaEvent> done;  // Null until everything is queued.
  bool agreed = true;                     // False while it is only launched ahead.

  // Returns a text like "rank 1 on host2, in allreduce.loss and 3 more".
  [[nodiscard]] std::string describe() const {
    const size_t more = operations.size() - 1;
    return cat(route->me, ", in ", operations.front()->request.name,
               more > 0 ? cat(" and ", more, " more") : "");
  }
  [[nodiscard]] bool inputs_are_ready() const {
    return std::ranges::all_of(operations, [](const OperationPtr& op) {
      const Work* work = Work::of(*op);
      return work == nullptr || work->inputs_ready().is_complete();
    });
  }
  [[nodiscard]] bool result_is_taken() const {
    return std::ranges::any_of(operations,
                               [](const OperationPtr& op) { return op->result_taken.load(); });
  }
  void record_wait(flight_recorder::Wait wait) const {
    for (const OperationPtr& op : operations) op->record_wait(wait);
  }
  // `error` may be null.
  void end(const Error* error) const {
    for (const OperationPtr& op : operations) Work::end(*op, error);
  }
};

using BatchPtr = std::shared_ptr<Batch>;

}  // namespace hvd::gpu
