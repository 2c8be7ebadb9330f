#include "runtime/gpu/mover.h"

#include <algorithm>
#include <cstring>

#include "common/error.h"
#include "runtime/kernels/reducer.h"

namespace hvd::gpu {
namespace {

constexpr unsigned kBlockThreads = 256;
constexpr size_t kElementsPerBlock = 4 * size_t{kBlockThreads};
constexpr size_t kMostBlocks = 65535;
// Every row of a grid is as wide as its largest move. A launch has at most this many blocks with
// nothing to do, which cost about as much as another launch.
constexpr size_t kMostIdleBlocks = 2048;

size_t blocks_for(size_t count) {
  return std::min((count + kElementsPerBlock - 1) / kElementsPerBlock, kMostBlocks);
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
  constexpr size_t kCount = kElementsPerBlock + 77;
  const double factor = lane == DType::uint8 ? 1 : 0.75;
  const size_t bytes = kCount * size_of(lane);
  std::vector<std::byte> data(bytes);
  for (size_t i = 0; i < bytes; ++i) data[i] = static_cast<std::byte>(i % 251);
  std::vector<std::byte> expected = data;
  if (lane != DType::uint8) {
    std::vector<double> values(kCount);
    for (size_t i = 0; i < kCount; ++i) values[i] = 0.37 * static_cast<double>(i) - 200;
    narrow_floats(data.data(), values.data(), kCount, lane);
    widen_floats(values.data(), data.data(), kCount, lane);
    for (double& value : values) value *= factor;
    narrow_floats(expected.data(), values.data(), kCount, lane);
  }
  const Block from = device_memory.take(bytes);
  const Block to = device_memory.take(bytes);
  const size_t cut = bytes - 3 * size_of(lane);
  copy_async(from.get(), data.data(), bytes, stream);
  launch({{to.get(), from.get(), cut}, {to.get() + cut, from.get() + cut, bytes - cut}}, lane,
         factor, stream);
  copy_async(data.data(), to.get(), bytes, stream);
  cuda().cuStreamSynchronize(stream);
  if (data != expected) fail(ErrorKind::system, kernel_name(lane), " gave a wrong result");
}

void Mover::move(std::vector<Move> moves, DType lane, double factor, Stream stream) const {
  std::erase_if(moves, [&](const Move& one) {
    return one.bytes == 0 || (one.to == one.from && factor == 1);
  });
  if (factor == 1 && (moves.size() <= 2 || !problem_.empty())) {
    for (const Move& one : moves) copy_async(one.to, one.from, one.bytes, stream);
    return;
  }
  std::ranges::sort(moves, std::greater(), &Move::bytes);
  launch(moves, lane, factor, stream);
}

void Mover::launch(const std::vector<Move>& largest_first, DType lane, double factor,
                   Stream stream) const {
  for (auto next = largest_first.begin(); next != largest_first.end();) {
    const size_t width = blocks_for(next->bytes / size_of(lane));
    MoveTable table;
    unsigned rows = 0;
    for (size_t idle = 0; next != largest_first.end() && rows < table.size(); ++next) {
      const size_t count = next->bytes / size_of(lane);
      idle += width - blocks_for(count);
      if (idle > kMostIdleBlocks) break;
      table[rows++] = {device_pointer(next->to), device_pointer(next->from), count};
    }
    std::array<void*, 2> parameters{&table, &factor};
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
