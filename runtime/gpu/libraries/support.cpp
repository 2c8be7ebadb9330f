#include "runtime/gpu/libraries/support.h"

#include "common/error.h"
#include "runtime/gpu/libraries/nccl_api.h"

namespace hvd::gpu {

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

LibraryInfo find_nccl() try {
  const Nccl& api = nccl();
  return {api.version, cat(nccl_version_text(api.version), " (", api.path, ')')};
} catch (const Error& error) {
  return {0, error.what()};
}

}  // namespace hvd::gpu
