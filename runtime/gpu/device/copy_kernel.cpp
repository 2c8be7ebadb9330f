#include "runtime/gpu/device/copy_kernel.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "runtime/kernels/reducer.h"

namespace hvd::gpu {
namespace {

constexpr unsigned kBlockThreads = 256;
constexpr size_t kAccessesPerBlock = 4 * size_t{kBlockThreads};
constexpr size_t kMostBlocks = 65535;
// Every row of a grid is as wide as its largest move. A launch has at most this many blocks with
// nothing to do, which cost about as much as another launch.
constexpr size_t kMostIdleBlocks = 2048;

size_t blocks_for(const Move& move, DType lane) {
  const bool wide = (device_pointer(move.to) - device_pointer(move.from)) % kVectorBytes == 0;
  const size_t block_bytes = kAccessesPerBlock * (wide ? kVectorBytes : size_of(lane));
  return std::min((move.bytes + block_bytes - 1) / block_bytes, kMostBlocks);
}

// Inputs for a kernel, and what it should make of each.
struct Sample {
  Scale scale;
  std::vector<std::byte> inputs;
  std::vector<std::byte> results;
};

Sample sample_for(DType lane, size_t bytes) {
  Sample sample{.inputs = std::vector<std::byte>(bytes)};
  for (size_t i = 0; i < bytes; ++i) sample.inputs[i] = static_cast<std::byte>(i % 251);
  sample.results = sample.inputs;
  if (lane == DType::uint8) return sample;

  sample.scale.factor = 0.75;
  if (size_of(lane) == 2) sample.scale.limit = 128;
  std::vector<double> values(bytes / size_of(lane));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = i % 97 == 5 ? HUGE_VAL : 0.37 * static_cast<double>(i % 1103) - 200;
  }
  narrow_floats(sample.inputs.data(), values.data(), values.size(), lane);
  widen_floats(values.data(), sample.inputs.data(), values.size(), lane);
  const auto [factor, limit] = sample.scale;
  for (double& value : values) {
    if (std::isfinite(value)) value = std::clamp(value * factor, -limit, limit);
  }
  narrow_floats(sample.results.data(), values.data(), values.size(), lane);
  return sample;
}

}  // namespace

DType lane_of(DType dtype) {
  if (is_complex(dtype)) return dtype == DType::complex64 ? DType::float32 : DType::float64;
  return is_real_float(dtype) ? dtype : DType::uint8;
}

void copy_async(void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes > 0) cuda().cuMemcpyAsync(device_pointer(to), device_pointer(from), bytes, stream);
}

Mover::Mover(MemoryPool& device_memory, Stream stream) {
  try {
    CUmod_st* module = nullptr;
    cuda().cuModuleLoadData(&module, ptx_module().c_str());
    for (const DType lane : kLanes) {
      CUfunc_st*& kernel = kernels_[static_cast<size_t>(lane)];
      cuda().cuModuleGetFunction(&kernel, module, kernel_name(lane).c_str());
      try_kernel(lane, device_memory, stream);
    }
  } catch (const Error& error) {
    problem_ = error.what();
  }
}

// The driver compiles the kernels, so no test of ours has run the result. This first launch also
// completes the driver's lazy loading, which could otherwise wait for a running NCCL kernel.
void Mover::try_kernel(DType lane, MemoryPool& device_memory, Stream stream) const {
  const size_t element = size_of(lane);
  const size_t cut = (kAccessesPerBlock + 77) * kVectorBytes;
  const size_t bytes = cut + 301 * element;
  const Sample sample = sample_for(lane, bytes);
  const Block from = device_memory.take(bytes);
  const Block to = device_memory.take(bytes);
  // The first has vectors between two ragged ends, and the second can have no vectors.
  const std::vector<Move> moves{
      {to.get() + element, from.get() + element, cut - 2 * element},
      {to.get() + cut, from.get() + cut + element, bytes - cut - element}};
  std::vector<std::byte> found(bytes, std::byte{0x5a});
  std::vector<std::byte> expected = found;
  for (const Move& one : moves) {
    std::copy_n(sample.results.begin() + (one.from - from.get()), one.bytes,
                expected.begin() + (one.to - to.get()));
  }
  copy_async(from.get(), sample.inputs.data(), bytes, stream);
  copy_async(to.get(), found.data(), bytes, stream);
  launch(moves, lane, sample.scale, stream);
  copy_async(found.data(), to.get(), bytes, stream);
  cuda().cuStreamSynchronize(stream);
  if (found != expected) fail(ErrorKind::system, kernel_name(lane), " gave a wrong result");
}

void Mover::move(std::vector<Move> moves, DType lane, Scale scale, Stream stream) const {
  const bool copies = scale.factor == 1;
  std::erase_if(moves,
                [&](const Move& one) { return one.bytes == 0 || (one.to == one.from && copies); });
  if (copies && (moves.size() <= 2 || !problem_.empty())) {
    for (const Move& one : moves) copy_async(one.to, one.from, one.bytes, stream);
    return;
  }
  launch(std::move(moves), lane, scale, stream);
}

void Mover::launch(std::vector<Move> moves, DType lane, Scale scale, Stream stream) const {
  const auto blocks = [lane](const Move& one) { return blocks_for(one, lane); };
  std::ranges::sort(moves, std::greater(), blocks);
  for (auto next = moves.begin(); next != moves.end();) {
    const size_t width = blocks(*next);
    MoveTable table;
    unsigned rows = 0;
    for (size_t idle = 0; next != moves.end() && rows < table.size(); ++next) {
      idle += width - blocks(*next);
      if (idle > kMostIdleBlocks) break;
      table[rows++] = {device_pointer(next->to), device_pointer(next->from), next->bytes};
    }
    std::array<void*, 3> parameters{&table, &scale.factor, &scale.limit};
    cuda().cuLaunchKernel(kernels_[static_cast<size_t>(lane)], static_cast<unsigned>(width), rows,
                          1, kBlockThreads, 1, 1, 0, stream, parameters.data(), nullptr);
  }
}

void Mover::fill_neutral(std::byte* block, size_t bytes, DType dtype, ReduceOp op, Stream stream) {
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
