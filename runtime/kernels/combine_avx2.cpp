// Compiled with -mavx2 -mf16c, and entered only on processors that have both.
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

}  // namespace

CombineKernel avx2_kernel(DType type, ReduceOp op) {
  return combine_loop::select<Avx2>(type, op);
}

}  // namespace hvd
