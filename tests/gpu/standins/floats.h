// 16-bit floats for the stand-ins, by arithmetic rather than by moving bits, so that they share no
// mistake with the code that they check.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace standin {

template <int kMantissaBits>
struct SmallFloat {
  static constexpr int kBias = (1 << (14 - kMantissaBits)) - 1;
  static constexpr int kOne = 1 << kMantissaBits;
  static constexpr int kInfinity = 0x7fff & ~(kOne - 1);

  static float decode(uint16_t bits) {
    const int size = bits & 0x7fff;
    const int exponent = size / kOne;
    const int mantissa = size % kOne + (exponent > 0 ? kOne : 0);
    float value =
        std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - kBias - kMantissaBits);
    if (size >= kInfinity) value = size == kInfinity ? INFINITY : NAN;
    return bits != size ? -value : value;
  }

  // Rounds to nearest, ties to even.
  static uint16_t encode(float value) {
    if (std::isnan(value)) return 0x7fff;
    int size = kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - kBias);
      const float steps = std::nearbyint(std::ldexp(std::fabs(value), kMantissaBits - exponent));
      size = std::min(size, (exponent + kBias - 1) * kOne + static_cast<int>(steps));
    }
    return static_cast<uint16_t>(size | (std::signbit(value) ? 0x8000 : 0));
  }
};

using Half = SmallFloat<10>;
using BFloat = SmallFloat<7>;

}  // namespace standin
