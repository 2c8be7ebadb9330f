#include "runtime/gpu/batch.h"

#include <algorithm>

#include "runtime/gpu/work.h"

namespace hvd::gpu {

std::string Batch::describe() const {
  const size_t more = operations.size() - 1;
  return cat(route->me, ", in ", operations.front()->request.name,
             more > 0 ? cat(" and ", more, " more") : "");
}

bool Batch::inputs_are_ready() const {
  return std::ranges::all_of(operations, [](const OperationPtr& op) {
    const Work* work = Work::of(*op);
    return work == nullptr || work->inputs_ready().is_complete();
  });
}

bool Batch::result_is_taken() const {
  return std::ranges::any_of(operations,
                             [](const OperationPtr& op) { return op->result_taken.load(); });
}

void Batch::record_wait(flight_recorder::Wait wait) const {
  for (const OperationPtr& op : operations) op->record_wait(wait);
}

void Batch::end(const Error* error) const {
  for (const OperationPtr& op : operations) Work::end(*op, error);
}

}  // namespace hvd::gpu
