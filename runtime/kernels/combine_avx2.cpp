// Compiled with -mavx2 -mf16c, and entered only on processors that have both. Those without
// -mprfchw's instruction ignore it.
#include <immintrin.h>

#include "runtime/kernels/combine_loop.h"

namespace hvd {
namespace {

struct Avx2 {
  static constexpr size_t kVectorBytes = 32;
  struct Float16;
};

struct Avx2::Float16 : combine_loop::Plain<Avx2, float> {
  static constexpr size_t kElementBytes = 2;

  static Vector load(const std::byte* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static void store(std::byte* to, Vector value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

using Bytes = combine_loop::Plain<Avx2, uint8_t>;

template <bool Twice, bool Takes>
void copy_blocks(std::byte* to, const std::byte* from, size_t bytes, std::byte* also) {
  const size_t lead = combine_loop::prefetch_lead(bytes);
  for (size_t at = 0; at < bytes; at += kCopyBlockBytes) {
    if (at + lead < bytes) {
      __builtin_prefetch(from + at + lead, Takes ? 1 : 0);
      __builtin_prefetch(to + at + lead, 1);
      if (Twice) __builtin_prefetch(also + at + lead, 1);
    }
    for (size_t part = at; part < at + kCopyBlockBytes; part += Avx2::kVectorBytes) {
      const Bytes::Vector value = Bytes::load(from + part);
      Bytes::store(to + part, value);
      if (Twice) Bytes::store(also + part, value);
    }
  }
}

}  // namespace

void avx2_copy(std::byte* to, const std::byte* from, size_t bytes, std::byte* also, bool takes) {
  if (also != nullptr) return copy_blocks<true, false>(to, from, bytes, also);
  (takes ? copy_blocks<false, true> : copy_blocks<false, false>)(to, from, bytes, nullptr);
}

void avx2_refill(std::byte* to, std::byte* slot, const std::byte* from, size_t bytes) {
  const size_t lead = combine_loop::prefetch_lead(bytes);
  for (size_t at = 0; at < bytes; at += kCopyBlockBytes) {
    if (at + lead < bytes) {
      __builtin_prefetch(slot + at + lead, 1);
      __builtin_prefetch(from + at + lead);
      __builtin_prefetch(to + at + lead, 1);
    }
    for (size_t part = at; part < at + kCopyBlockBytes; part += Avx2::kVectorBytes) {
      Bytes::store(to + part, Bytes::load(slot + part));
      Bytes::store(slot + part, Bytes::load(from + part));
    }
  }
}

CombineKernel avx2_kernel(DType type, ReduceOp op) {
  return combine_loop::select<Avx2>(type, op);
}

}  // namespace hvd
