#include "python/tensorflow_bridge/gpu.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "python/tensorflow_bridge/api.h"

namespace hvd::tf::gpu {
namespace {

constexpr int kPointerDeviceOrdinal = 9;     // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
constexpr unsigned kStreamNonBlocking = 1;   // CU_STREAM_NON_BLOCKING
constexpr unsigned kEventDisableTiming = 2;  // CU_EVENT_DISABLE_TIMING
constexpr int kNotFound = 500;               // CUDA_ERROR_NOT_FOUND

template <typename... Parameters>
int try_call(const char* name, Parameters... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) return kNotFound;
  return reinterpret_cast<int (*)(Parameters...)>(function)(arguments...);
}

template <typename... Parameters>
void call(const char* name, Parameters... arguments) {
  const int result = try_call(name, arguments...);
  if (result == kNotFound) {
    throw Failure(Code::internal, "found no CUDA driver with ", name,
                  ". On other kinds of GPU, pass device_dense='/cpu:0' and device_sparse='/cpu:0'");
  }
  if (result != 0) throw Failure(Code::internal, name, " gave CUDA error ", result);
}

class CurrentContext {
 public:
  explicit CurrentContext(void* context) { call("cuCtxPushCurrent_v2", context); }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    void* context = nullptr;
    try_call("cuCtxPopCurrent_v2", &context);
  }
};

// Like TensorFlow, we keep these for the life of the process.
struct Handles {
  void* context = nullptr;  // The primary one, which TensorFlow uses.
  void* stream = nullptr;
  void* event = nullptr;
};

Handles handles_of(int ordinal) {
  static std::mutex mutex;
  static auto* const by_ordinal = new std::map<int, Handles>;
  const std::lock_guard lock(mutex);
  if (const auto found = by_ordinal->find(ordinal); found != by_ordinal->end()) {
    return found->second;
  }
  Handles made;
  int device = 0;
  call("cuDeviceGet", &device, ordinal);
  call("cuDevicePrimaryCtxRetain", &made.context, device);
  const CurrentContext current(made.context);
  call("cuStreamCreate", &made.stream, kStreamNonBlocking);
  call("cuEventCreate", &made.event, kEventDisableTiming);
  return (*by_ordinal)[ordinal] = made;
}

// False if the driver cannot capture a context's work in an event.
bool wait_on_device(const Handles& gpu) {
  // Another thread must not record in the event between these two calls.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (try_call("cuCtxRecordEvent", gpu.context, gpu.event) != 0) return false;
  call("cuStreamWaitEvent", gpu.stream, gpu.event, 0U);
  return true;
}

}  // namespace

int ordinal_of(const void* address) {
  int ordinal = 0;
  call("cuPointerGetAttribute", &ordinal, kPointerDeviceOrdinal,
       reinterpret_cast<unsigned long long>(address));
  return ordinal;
}

void* stream_behind_queued_work(int ordinal) {
  const Handles gpu = handles_of(ordinal);
  const CurrentContext current(gpu.context);
  // If the first failed because the context is broken, the second reports that.
  if (!wait_on_device(gpu)) call("cuCtxSynchronize");
  return gpu.stream;
}

}  // namespace hvd::tf::gpu
