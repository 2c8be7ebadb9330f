#include "runtime/gpu/device/cuda_event.h"

namespace hvd::gpu {

CudaEvent::CudaEvent(EventPool& pool) : pool_(pool) {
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

CudaEvent::CudaEvent(EventPool& pool, Stream stream) : CudaEvent(pool) {
  cuda().cuEventRecord(event_, stream);
}

// Waits that are already queued keep their meaning when the event is recorded again.
CudaEvent::~CudaEvent() {
  const std::lock_guard lock(pool_.mutex);
  pool_.spare.push_back(event_);
}

bool CudaEvent::is_complete() const {
  const int result = cuda().cuEventQuery.raw(event_);
  if (result == kCudaNotReady) return false;
  check_cuda(result, "work on the GPU");
  return true;
}

}  // namespace hvd::gpu
