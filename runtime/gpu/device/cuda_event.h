#pragma once

#include <mutex>
#include <vector>

#include "runtime/gpu/libraries/cuda_api.h"

namespace hvd::gpu {

// The spare events of one context.
struct EventPool {
  std::mutex mutex;
  std::vector<EventHandle> spare;
};

// A CUDA event that has always been recorded. CUDA counts one that has not as complete, so waiting
// for it would silently wait for nothing.
class CudaEvent {
 public:
  // Records the event after what is queued now. The pool's context must be current.
  CudaEvent(EventPool& pool, Stream stream) : CudaEvent(pool) {
    cuda().cuEventRecord(event_, stream);
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  // Waits that are already queued keep their meaning when the event is recorded again.
  ~CudaEvent() {
    const std::lock_guard lock(pool_.mutex);
    pool_.spare.push_back(event_);
  }

  // Throws if the device has failed.
  [[nodiscard]] bool is_complete() const {
    const int result = cuda().cuEventQuery.raw(event_);
    if (result == kCudaNotReady) return false;
    check_cuda(result, "work on the GPU");
    return true;
  }
  // Later work on `stream`, which may be another device's, runs after the event.
  void block_stream(Stream stream) const { cuda().cuStreamWaitEvent(stream, event_, 0); }

 private:
  explicit CudaEvent(EventPool& pool) : pool_(pool) {
    {
      const std::lock_guard lock(pool.mutex);
      if (!pool.spare.empty()) {
        event_ = pool.spare.back();
        pool.spare.pop_back();
        return;
      }
    }
    cuda().cuEventCreate(&event_, kEventDisableTiming);
  }

  EventPool& pool_;
  EventHandle event_ = nullptr;
};

}  // namespace hvd::gpu
