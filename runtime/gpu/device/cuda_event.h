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

// A point in a stream's work. It is an event that has always been recorded: CUDA counts one that
// has not as reached, so waiting for it would silently wait for nothing.
class CudaEvent {
 public:
  // Marks the end of what is queued now. The pool's context must be current.
  CudaEvent(EventPool& pool, Stream stream);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent();

  // Throws if the device has failed.
  [[nodiscard]] bool is_complete() const;
  // What is queued on `stream` from now on runs after this point. It may be another device's.
  void block_stream(Stream stream) const { cuda().cuStreamWaitEvent(stream, event_, 0); }

 private:
  explicit CudaEvent(EventPool& pool);

  EventPool& pool_;
  EventHandle event_ = nullptr;
};

}  // namespace hvd::gpu
