#include "runtime/gpu/device/gpu.h"

#include <map>

#include "common/error.h"
#include "runtime/base/log.h"

namespace hvd::gpu {
namespace {

// These are never destroyed, because threads may still use them while the process exits.
std::mutex& known_mutex = *new std::mutex;
std::map<int, Gpu*>& known = *new std::map<int, Gpu*>;

}  // namespace

Gpu& Gpu::get(int ordinal) {
  const std::lock_guard lock(known_mutex);
  if (const auto found = known.find(ordinal); found != known.end()) return *found->second;
  auto* const gpu = new Gpu(ordinal);
  return *(known[ordinal] = gpu);
}

std::vector<Gpu*> Gpu::in_use() {
  const std::lock_guard lock(known_mutex);
  std::vector<Gpu*> gpus;
  gpus.reserve(known.size());
  for (const auto& [ordinal, gpu] : known) gpus.push_back(gpu);
  return gpus;
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  const Cuda& api = cuda();
  api.cuInit(0);
  int count = 0;
  api.cuDeviceGetCount(&count);
  if (ordinal < 0 || ordinal >= count) {
    fail(ErrorKind::invalid_argument, "there is no GPU ", ordinal, "; this process sees ", count);
  }
  int device = 0;
  api.cuDeviceGet(&device, ordinal);
  api.cuDeviceGetUuid(&uuid_, device);
  api.cuDevicePrimaryCtxRetain(&context_, device);

  // Other ranks wait for this stream, so it goes ahead of the backward pass.
  const Scope scope(*this);
  int lowest = 0;
  int highest = 0;
  api.cuCtxGetStreamPriorityRange(&lowest, &highest);
  api.cuStreamCreateWithPriority(&collective_stream_, kStreamNonBlocking, highest);
  api.cuStreamCreateWithPriority(&copy_stream_, kStreamNonBlocking, highest);
}

const CopyKernel& Gpu::copy_kernel() {
  const std::lock_guard lock(copy_kernel_mutex_);
  if (!copy_kernel_) copy_kernel_.emplace(device_memory_, copy_stream_);
  return *copy_kernel_;
}

void Gpu::free_spare_memory() try {
  const Scope scope(*this);
  device_memory_.free_spares();
  pinned_memory_.free_spares();
} catch (const Error& error) {
  log(LogLevel::debug, error.what());
}

Gpu::Scope::Scope(const Gpu& gpu) {
  cuda().cuCtxPushCurrent_v2(gpu.context_);
  cuda().cuThreadExchangeStreamCaptureMode.raw(&capture_mode_);
}

Gpu::Scope::~Scope() {
  Context popped = nullptr;
  cuda().cuThreadExchangeStreamCaptureMode.raw(&capture_mode_);
  cuda().cuCtxPopCurrent_v2.raw(&popped);
}

}  // namespace hvd::gpu
