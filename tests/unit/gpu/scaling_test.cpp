// Averages of 16-bit floats, at rank counts that the stand-ins cannot reach.
#include "runtime/gpu/device/scaling.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/unit/catch.h"

using namespace hvd;
using namespace hvd::gpu;

namespace {

// To nearest even, with the type's precision and no bound on the exponent.
double rounded(double value, DType dtype) {
  const int last_bit = std::ilogb(value) - (dtype == DType::float16 ? 10 : 7);
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
}

// By count, the largest sum that any order of additions makes of that many copies of `value`.
// Rounding is monotonic, so smaller inputs make no larger sum.
std::vector<double> worst_sums(double value, size_t most, DType dtype) {
  std::vector<double> sums{0, value};
  for (size_t count = 2; count <= most; ++count) {
    double worst = 0;
    for (size_t left = 1; left <= count / 2; ++left) {
      worst = std::max(worst, sums[left] + sums[count - left]);
    }
    sums.push_back(rounded(worst, dtype));
  }
  return sums;
}

}  // namespace

TEST_CASE("no order of additions takes an average of 16-bit floats out of range") {
  constexpr size_t kMaxMembers = 9000;
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const double top = largest_finite(dtype);
    for (const double prescale : {1.0, 1.0 / 3, 0.3, 1e-3, 5.0}) {
      // The shrinking is a power of two, which changes no rounding.
      const auto sums = worst_sums(rounded(top * prescale, dtype), kMaxMembers, dtype);
      for (size_t members = 2; members <= kMaxMembers; ++members) {
        CAPTURE(name_of(dtype), prescale, members);
        const auto [before, after] =
            scaling_of({dtype, ReduceOp::average, prescale, 1 / prescale}, members);
        const double shrink = before.factor / prescale;
        REQUIRE(shrink == std::ldexp(1.0, std::ilogb(shrink)));
        REQUIRE(sums[members] * shrink <= top);
        REQUIRE(after.limit == top);
        REQUIRE(std::abs(before.factor * after.factor * static_cast<double>(members) - 1) < 1e-15);
      }
    }
  }
}

TEST_CASE("an average shrinks no more than it must") {
  const auto factors = [](double prescale, size_t members) {
    const Scaling scaling = scaling_of({DType::float16, ReduceOp::average, prescale}, members);
    return std::pair(scaling.before.factor, scaling.after.factor);
  };
  // A factor of 1 saves the second pass over a large tensor.
  CHECK(factors(1, 8) == std::pair(1.0 / 8, 1.0));
  CHECK(factors(1, 2048) == std::pair(1.0 / 2048, 1.0));
  CHECK(factors(1, 6) == std::pair(1.0 / 8, 8.0 / 6));
  CHECK(factors(0.5, 8) == std::pair(1.0 / 8, 0.5));
  CHECK(factors(0.01, 8) == std::pair(0.01, 1.0 / 8));
  CHECK(factors(0, 8) == std::pair(0.0, 1.0 / 8));
  CHECK(factors(1, 1) == std::pair(1.0, 1.0));
}

TEST_CASE("only averages of 16-bit floats shrink, and only those that must fit are clamped") {
  for (const ReduceSpec& reduce_spec : {ReduceSpec{DType::float32, ReduceOp::average},
                                        ReduceSpec{DType::float16, ReduceOp::sum, 1, 1.0 / 8}}) {
    const auto [before, after] = scaling_of(reduce_spec, 8);
    CHECK(before.factor == 1);
    CHECK(after.factor == 1.0 / 8);
    CHECK(std::isinf(after.limit));
  }
  CHECK(std::isinf(scaling_of({DType::float16, ReduceOp::average, 1, 1.001}, 8).after.limit));
}
