#include "python/tensorflow_bridge/gpu.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "python/tensorflow_bridge/api.h"

namespace hvd::tf::gpu {
namespace {

constexpr int kPointerDeviceOrdinal = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

template <typename... Parameters>
void call(const char* name, Parameters... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) {
    throw Failure(Code::internal, "found no CUDA driver with ", name,
                  ". On other kinds of GPU, pass device_dense='/cpu:0' and device_sparse='/cpu:0'");
  }
  const int result = reinterpret_cast<int (*)(Parameters...)>(function)(arguments...);
  if (result != 0) throw Failure(Code::internal, name, " gave CUDA error ", result);
}

// The context that TensorFlow uses. Like TensorFlow, we keep it for the life of the process.
void* primary_context(int ordinal) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, void*>;
  const std::lock_guard lock(mutex);
  void*& context = (*contexts)[ordinal];
  if (context == nullptr) {
    int device = 0;
    call("cuDeviceGet", &device, ordinal);
    call("cuDevicePrimaryCtxRetain", &context, device);
  }
  return context;
}

}  // namespace

int ordinal_of(const void* address) {
  int ordinal = 0;
  call("cuPointerGetAttribute", &ordinal, kPointerDeviceOrdinal,
       reinterpret_cast<unsigned long long>(address));
  return ordinal;
}

void synchronize(int ordinal) {
  void* context = primary_context(ordinal);
  call("cuCtxPushCurrent_v2", context);
  try {
    call("cuCtxSynchronize");
  } catch (const Failure&) {
    call("cuCtxPopCurrent_v2", &context);
    throw;
  }
  call("cuCtxPopCurrent_v2", &context);
}

}  // namespace hvd::tf::gpu
