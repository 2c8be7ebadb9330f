// Our only GPU code: a kernel that copies many stretches of memory in one launch, multiplying
// floats on the way. It is PTX text, which any driver since CUDA 9 compiles for its own GPU, so
// building needs no CUDA compiler and new GPUs need no new wheel.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "runtime/base/types.h"

namespace hvd::gpu {

// The module has a kernel named kernel_name(type) for each of these. That for uint8 only copies.
inline constexpr std::array kScalarTypes{DType::uint8, DType::float16, DType::bfloat16,
                                         DType::float32, DType::float64};

// A copy whose two addresses are equal modulo this goes in vectors of this size, except at its
// ends. Any other goes element by element.
inline constexpr size_t kVectorBytes = 16;

// The kernels take a CopyTable, a factor and a limit, the last two as doubles. A finite 16-bit
// float whose product exceeds the limit in magnitude becomes the limit, with the product's sign.
// Row y of the grid works on entry y, whatever its width.
struct CopyEntry {
  uint64_t to = 0;
  uint64_t from = 0;
  uint64_t bytes = 0;
};
using CopyTable = std::array<CopyEntry, 128>;

std::string kernel_name(DType scalar_type);
std::string ptx_module();

}  // namespace hvd::gpu
