#pragma once

#include <memory>

#include "runtime/base/clock.h"
#include "runtime/gpu/batch.h"
#include "runtime/gpu/nccl/plan.h"

namespace hvd::gpu {

// Queues batches on a device's collective stream. One thread at a time may use it.
//
// A process communicates through one device, which keeps all of its NCCL work in one order. Tensors
// on its other devices are copied there and back.
class BatchLauncher final : private PlanRunner {
 public:
  BatchLauncher(Gpu& gpu, CancelCheck check_cancel)
      : gpu_(gpu), check_cancel_(std::move(check_cancel)) {}

  void connect(const Route& route) const;
  // Returns the event at which the batch's results are in place.
  std::shared_ptr<const CudaEvent> launch(Batch& batch);

 private:
  Tensor stage_in(const Operation& op, size_t index);
  void stage_out(const Tensor& tensor) const;

  std::byte* workspace(size_t bytes) override;
  std::byte* temporary(size_t bytes) override;
  void run(PlanStep step) override;

  Gpu& gpu_;
  const CancelCheck check_cancel_;
  Batch* batch_ = nullptr;
  // The stream runs one step after another, so they can all use the same workspace.
  Block workspace_;
  size_t workspace_bytes_ = 0;
};

}  // namespace hvd::gpu
