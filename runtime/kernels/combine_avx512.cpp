// Compiled with -mavx512f, and entered only on processors that have it. Only the 16-bit floats are
// here: converting them costs more than moving them, whereas the other types wait for memory.
#include <immintrin.h>

#include "runtime/kernels/combine_loop.h"

namespace hvd {
namespace {

struct Avx512 {
  static constexpr size_t kVectorBytes = 64;
};

struct Float16 : combine_loop::Plain<Avx512, float> {
  static constexpr size_t kElementBytes = 2;
  // GCC 12 finds an uninitialised variable in its own intrinsics that take no mask.
  static constexpr __mmask16 kAllLanes = 0xffff;

  static Vector load(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(kAllLanes,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static void store(std::byte* to, Vector value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

CombineKernel avx512_kernel(DType type, ReduceOp op) {
  if (type == DType::float16) return combine_loop::for_op<Float16>(op);
  if (type == DType::bfloat16) return combine_loop::for_op<combine_loop::BFloat16<Avx512>>(op);
  return avx2_kernel(type, op);
}

}  // namespace hvd
