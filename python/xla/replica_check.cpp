#include "python/xla/replica_check.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <vector>

#include "python/xla/failure.h"

namespace hvd::xla {
namespace {

// Returns a status, and unless that is HVD_OK, writes a message of at most `capacity` bytes.
using Check = hvd_status (*)(int32_t counter, const float* samples, size_t count, char* message,
                             size_t capacity);
std::atomic<Check> python_check = nullptr;

// The destination is pageable, so the copy has ended when the driver returns.
std::vector<float> copy_to_host(std::span<const float> samples, void* stream) {
  using Copy = int (*)(void* to, const void* from, size_t bytes, void* stream);
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto copy = driver ? reinterpret_cast<Copy>(dlsym(driver, "cuMemcpyAsync")) : nullptr;
  std::vector<float> host(samples.size());
  if (copy == nullptr || copy(host.data(), samples.data(), samples.size_bytes(), stream) != 0) {
    throw Failure(HVD_SYSTEM_ERROR, "cannot copy samples of the parameters from the GPU");
  }
  return host;
}

}  // namespace

void check_replicas(int32_t counter, std::span<const float> samples, bool on_gpu, void* stream) {
  const std::vector<float> host =
      on_gpu ? copy_to_host(samples, stream) : std::vector(samples.begin(), samples.end());
  std::array<char, 2048> message{};
  const hvd_status status =
      python_check.load()(counter, host.data(), host.size(), message.data(), message.size() - 1);
  if (status != HVD_OK) throw Failure(status, message.data());
}

}  // namespace hvd::xla

// Python calls this before it makes a step counter, without which no check falls due.
extern "C" HVD_API void hvd_xla_set_replica_check(hvd::xla::Check check) {
  hvd::xla::python_check = check;
}
