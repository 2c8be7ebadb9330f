#include "runtime/gpu/device/scaling.h"

#include <algorithm>
#include <cmath>

namespace hvd::gpu {
namespace {

// Scale factors such as 1/f and f may multiply to a little more than 1. Up to this product, the
// largest 16-bit float still rounds to itself.
constexpr double kAboutOne = 1 + 0x1p-16;

int significant_bits(DType dtype) {
  return dtype == DType::float16 ? 11 : 8;
}

int ceil_log2(double value) {
  int exponent = 0;
  return std::frexp(value, &exponent) == 0.5 ? exponent - 1 : exponent;
}

// The bits by which a sum of `members` values can outgrow the type, in any order of additions.
// While the type can count the members exactly, every partial sum of its largest values rounds
// down. Beyond that they may round up, by less than a factor of 2 for each further significand's
// worth of bits.
int growth_of_sum(size_t members, DType dtype) {
  const int bits = ceil_log2(static_cast<double>(members));
  return bits + (bits - 1) / significant_bits(dtype);
}

}  // namespace

double largest_finite(DType dtype) {
  return dtype == DType::float16 ? 0x1.ffcp15 : 0x1.fep127;
}

Scaling scaling_of(const ReduceSpec& spec, size_t members) {
  Scaling scaling{{spec.prescale}, {spec.postscale}};
  if (spec.op != ReduceOp::average || members == 1) return scaling;
  scaling.after.factor /= static_cast<double>(members);
  const DType dtype = spec.dtype;
  if (dtype != DType::float16 && dtype != DType::bfloat16) return scaling;
  if (!std::isnormal(spec.prescale)) return scaling;

  const int shrink =
      std::max(0, growth_of_sum(members, dtype) + ceil_log2(std::abs(spec.prescale)));
  scaling.before.factor = std::ldexp(scaling.before.factor, -shrink);
  scaling.after.factor = std::ldexp(scaling.after.factor, shrink);
  // Such an average is no larger than its largest input, so only rounding can take it out of range.
  // The sum is infinite only if an input was, and then stays so.
  if (std::abs(spec.prescale * spec.postscale) <= kAboutOne) {
    scaling.after.limit = largest_finite(dtype);
  }
  return scaling;
}

}  // namespace hvd::gpu
