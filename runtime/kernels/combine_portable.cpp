#include <cstring>

#include "runtime/kernels/combine_loop.h"
#include "runtime/kernels/copy.h"
#include "runtime/kernels/half.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace hvd {
namespace {

// 16-byte vectors are native to every 64-bit processor that we know of.
struct Portable {
  static constexpr size_t kVectorBytes = 16;
  struct Float16;
};

struct Portable::Float16 : combine_loop::Plain<Portable, float> {
  static constexpr size_t kElementBytes = 2;

  static Vector load(const std::byte* from) {
    uint16_t halves[kLanes];
    std::memcpy(halves, from, sizeof halves);
    Vector value{};
    for (size_t i = 0; i < kLanes; ++i) value[i] = float16_to_float(halves[i]);
    return value;
  }
  static void store(std::byte* to, Vector value) {
    uint16_t halves[kLanes];
    for (size_t i = 0; i < kLanes; ++i) halves[i] = float_to_float16(value[i]);
    std::memcpy(to, halves, sizeof halves);
  }
};

#if defined(__x86_64__)
bool has_avx2_and_f16c() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) != 0 &&
         (c & bit_F16C) != 0;
}

bool runs_avx2() {
  static const bool answer = has_avx2_and_f16c();
  return answer;
}

// How much of a copy AVX2's loops do.
size_t avx2_share(size_t bytes) {
  return bytes > combine_loop::kNearBytes && runs_avx2() ? bytes - bytes % kCopyBlockBytes : 0;
}
#endif

void copy(std::byte* to, const std::byte* from, size_t bytes, std::byte* also,
          [[maybe_unused]] bool takes) {
  size_t done = 0;
#if defined(__x86_64__)
  done = avx2_share(bytes);
  if (done > 0) avx2_copy(to, from, done, also, takes);
#endif
  if (done == bytes) return;
  std::memcpy(to + done, from + done, bytes - done);
  if (also != nullptr) std::memcpy(also + done, from + done, bytes - done);
}

}  // namespace

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, std::byte* also) {
  copy(to, from, bytes, also, false);
}

void take_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  copy(to, from, bytes, nullptr, true);
}

void refill_bytes(std::byte* to, std::byte* slot, const std::byte* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  done = avx2_share(bytes);
  if (done > 0) avx2_refill(to, slot, from, done);
#endif
  if (done == bytes) return;
  std::memcpy(to + done, slot + done, bytes - done);
  std::memcpy(slot + done, from + done, bytes - done);
}

CombineKernel portable_kernel(DType type, ReduceOp op) {
  return combine_loop::select<Portable>(type, op);
}

std::span<const KernelSet> kernel_sets() {
#if defined(__x86_64__)
  static constexpr KernelSet kSets[] = {portable_kernel, avx2_kernel, avx512_kernel};
  if (!runs_avx2()) return {kSets, 1};
  if (!__builtin_cpu_supports("avx512f")) return {kSets, 2};
#else
  static constexpr KernelSet kSets[] = {portable_kernel};
#endif
  return kSets;
}

CombineKernel best_kernel(DType type, ReduceOp op) {
  return kernel_sets().back()(type, op);
}

}  // namespace hvd
