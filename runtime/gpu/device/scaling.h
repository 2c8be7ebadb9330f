// The multiplications before and after NCCL's reduction.
//
// NCCL adds 16-bit floats in their own type, where a sum may overflow although the average fits. So
// an average shrinks its inputs by a power of two, which is exact except for subnormal results, and
// undoes that afterwards. ncclAvg is no use: it rounds 1/n to the element type, which biases
// bfloat16.
#pragma once

#include <cstddef>
#include <limits>

#include "runtime/kernels/reducer.h"

namespace hvd::gpu {

struct Scale {
  double factor = 1;
  // The product of a finite 16-bit float is clamped to this magnitude.
  double limit = std::numeric_limits<double>::infinity();
};

struct Scaling {
  Scale before;
  Scale after;
};

Scaling scaling_of(const ReduceSpec& spec, size_t members);

// For float16 or bfloat16.
double largest_finite(DType dtype);

}  // namespace hvd::gpu
