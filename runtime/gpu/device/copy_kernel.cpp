#include "runtime/gpu/device/copy_kernel.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "runtime/kernels/reducer.h"

namespace hvd::gpu {
namespace {

constexpr unsigned kBlockThreads = 256;
constexpr size_t kAccessesPerBlock = 4 * size_t{kBlockThreads};
constexpr size_t kMaxBlocks = 65535;
// Every row of a grid is as wide as its largest copy. A launch has at most this many blocks with
// nothing to do, which cost about as much as another launch.
constexpr size_t kMaxIdleBlocks = 2048;

size_t blocks_for(const Copy& copy, DType scalar_type) {
  const bool wide = (device_pointer(copy.to) - device_pointer(copy.from)) % kVectorBytes == 0;
  const size_t block_bytes = kAccessesPerBlock * (wide ? kVectorBytes : size_of(scalar_type));
  return std::min((copy.bytes + block_bytes - 1) / block_bytes, kMaxBlocks);
}

// Inputs for a kernel, and what it should make of each.
struct Sample {
  Scale scale;
  std::vector<std::byte> inputs;
  std::vector<std::byte> results;
};

Sample sample_for(DType scalar_type, size_t bytes) {
  Sample sample{.inputs = std::vector<std::byte>(bytes)};
  for (size_t i = 0; i < bytes; ++i) sample.inputs[i] = static_cast<std::byte>(i % 251);
  sample.results = sample.inputs;
  if (scalar_type == DType::uint8) return sample;

  sample.scale.factor = 0.75;
  if (size_of(scalar_type) == 2) sample.scale.limit = 128;
  std::vector<double> values(bytes / size_of(scalar_type));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = i % 97 == 5 ? HUGE_VAL : 0.37 * static_cast<double>(i % 1103) - 200;
  }
  narrow_floats(sample.inputs.data(), values.data(), values.size(), scalar_type);
  widen_floats(values.data(), sample.inputs.data(), values.size(), scalar_type);
  const auto [factor, limit] = sample.scale;
  for (double& value : values) {
    if (std::isfinite(value)) value = std::clamp(value * factor, -limit, limit);
  }
  narrow_floats(sample.results.data(), values.data(), values.size(), scalar_type);
  return sample;
}

}  // namespace

DType scalar_type_of(DType dtype) {
  if (is_complex(dtype)) return dtype == DType::complex64 ? DType::float32 : DType::float64;
  return is_real_float(dtype) ? dtype : DType::uint8;
}

void copy_async(void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes > 0) cuda().cuMemcpyAsync(device_pointer(to), device_pointer(from), bytes, stream);
}

CopyKernel::CopyKernel(MemoryPool& device_memory, Stream stream) {
  try {
    CUmod_st* module = nullptr;
    cuda().cuModuleLoadData(&module, ptx_module().c_str());
    for (const DType scalar_type : kScalarTypes) {
      CUfunc_st*& kernel = kernels_[static_cast<size_t>(scalar_type)];
      cuda().cuModuleGetFunction(&kernel, module, kernel_name(scalar_type).c_str());
      try_kernel(scalar_type, device_memory, stream);
    }
  } catch (const Error& error) {
    problem_ = error.what();
  }
}

// The driver compiles the kernels, so no test of ours has run the result. This first launch also
// completes the driver's lazy loading, which could otherwise wait for a running NCCL kernel.
void CopyKernel::try_kernel(DType scalar_type, MemoryPool& device_memory, Stream stream) const {
  const size_t element = size_of(scalar_type);
  const size_t cut = (kAccessesPerBlock + 77) * kVectorBytes;
  const size_t bytes = cut + 301 * element;
  const Sample sample = sample_for(scalar_type, bytes);
  const Block from = device_memory.take(bytes);
  const Block to = device_memory.take(bytes);
  // The first copy has vectors between two ragged ends, and the second can have no vectors.
  const std::vector<Copy> copies{
      {to.get() + element, from.get() + element, cut - 2 * element},
      {to.get() + cut, from.get() + cut + element, bytes - cut - element}};
  std::vector<std::byte> found(bytes, std::byte{0x5a});
  std::vector<std::byte> expected = found;
  for (const Copy& one : copies) {
    std::copy_n(sample.results.begin() + (one.from - from.get()), one.bytes,
                expected.begin() + (one.to - to.get()));
  }
  copy_async(from.get(), sample.inputs.data(), bytes, stream);
  copy_async(to.get(), found.data(), bytes, stream);
  launch(copies, scalar_type, sample.scale, stream);
  copy_async(found.data(), to.get(), bytes, stream);
  cuda().cuStreamSynchronize(stream);
  if (found != expected) fail(ErrorKind::system, kernel_name(scalar_type), " gave a wrong result");
}

void CopyKernel::run(std::vector<Copy> copies, DType scalar_type, Scale scale,
                     Stream stream) const {
  const bool is_plain = scale.factor == 1;
  std::erase_if(
      copies, [&](const Copy& one) { return one.bytes == 0 || (one.to == one.from && is_plain); });
  if (is_plain && (copies.size() <= 2 || !problem_.empty())) {
    for (const Copy& one : copies) copy_async(one.to, one.from, one.bytes, stream);
    return;
  }
  launch(std::move(copies), scalar_type, scale, stream);
}

void CopyKernel::launch(std::vector<Copy> copies, DType scalar_type, Scale scale,
                        Stream stream) const {
  const auto blocks = [scalar_type](const Copy& one) { return blocks_for(one, scalar_type); };
  std::ranges::sort(copies, std::greater(), blocks);
  for (auto next = copies.begin(); next != copies.end();) {
    const size_t width = blocks(*next);
    CopyTable table;
    unsigned rows = 0;
    for (size_t idle = 0; next != copies.end() && rows < table.size(); ++next) {
      idle += width - blocks(*next);
      if (idle > kMaxIdleBlocks) break;
      table[rows++] = {device_pointer(next->to), device_pointer(next->from), next->bytes};
    }
    std::array<void*, 3> parameters{&table, &scale.factor, &scale.limit};
    cuda().cuLaunchKernel(kernels_[static_cast<size_t>(scalar_type)], static_cast<unsigned>(width),
                          rows, 1, kBlockThreads, 1, 1, 0, stream, parameters.data(), nullptr);
  }
}

void CopyKernel::fill_neutral(std::byte* block, size_t bytes, DType dtype, ReduceOp op,
                              Stream stream) {
  // Blocks have room for whole patterns. A complex128 is reduced only by sum, and so is all zeros.
  std::array<uint32_t, 2> pattern{};
  hvd::fill_neutral(reinterpret_cast<std::byte*>(pattern.data()), sizeof pattern / size_of(dtype),
                    dtype, op);
  const DevicePointer start = device_pointer(block);
  if (pattern[0] == pattern[1]) {
    cuda().cuMemsetD32Async(start, pattern[0], (bytes + 3) / 4, stream);
    return;
  }
  // The driver has no 64-bit memset.
  cuda().cuMemsetD32Async(start, pattern[0], 1, stream);
  cuda().cuMemsetD32Async(start + 4, pattern[1], 1, stream);
  for (size_t filled = sizeof pattern; filled < bytes; filled *= 2) {
    copy_async(block + filled, block, std::min(filled, bytes - filled), stream);
  }
}

}  // namespace hvd::gpu
