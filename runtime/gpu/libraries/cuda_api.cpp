#include "runtime/gpu/libraries/cuda_api.h"

#include "common/error.h"

namespace hvd::gpu {
namespace {

Cuda load() {
  const Library library = Library::find("libcuda.so.1", {});
  Cuda api;
#define HVD_RESOLVE(function, ...) library.require_symbol(api.function.raw, api.function.name);
  HVD_CUDA_FUNCTIONS(HVD_RESOLVE)
#undef HVD_RESOLVE
  api.path = library.path();
  return api;
}

}  // namespace

const Cuda& cuda() {
  // The table is never destroyed, because threads may still use it while the process exits.
  static const Cuda* const api = new Cuda(load());
  return *api;
}

void check_cuda(int result, const char* function) {
  if (result == kCudaSuccess) return;
  const char* text = nullptr;
  cuda().cuGetErrorString.raw(result, &text);
  fail(ErrorKind::system, function, " failed: ", text != nullptr ? text : "unknown error",
       " (CUDA error ", result, ")");
}

LibraryInfo find_driver() try {
  const Cuda& api = cuda();
  api.cuInit(0);
  int version = 0;
  int count = 0;
  api.cuDriverGetVersion(&version);
  api.cuDeviceGetCount(&count);
  return {count > 0 ? version : 0, cat("CUDA ", version / 1000, '.', version % 1000 / 10, " with ",
                                       count, count == 1 ? " GPU (" : " GPUs (", api.path, ')')};
} catch (const Error& error) {
  return {0, error.what()};
}

}  // namespace hvd::gpu
