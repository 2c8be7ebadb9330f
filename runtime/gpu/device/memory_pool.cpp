#include "runtime/gpu/device/memory_pool.h"

#include <bit>
#include <vector>

#include "common/error.h"

namespace hvd::gpu {
namespace {

// Spare memory is memory that the framework cannot use.
constexpr size_t kSpareBytes = size_t{128} << 20;
constexpr auto kSpareLife = std::chrono::seconds(10);

// There are eight sizes to each power of two, so that results of varying size find blocks to reuse.
size_t block_size(size_t bytes) {
  const size_t step = std::max<size_t>(512, std::bit_floor(bytes) / 8);
  return (std::max<size_t>(bytes, 1) + step - 1) / step * step;
}

}  // namespace

Block MemoryPool::take(size_t bytes) {
  release_held();
  const size_t size = block_size(bytes);
  std::unique_lock lock(mutex_);
  if (const auto fit = spares_.lower_bound(size); fit != spares_.end() && fit->first <= 2 * size) {
    const auto spare = spares_.extract(fit);
    spare_bytes_ -= spare.key();
    lock.unlock();
    return wrap(spare.mapped().data, spare.key());
  }
  lock.unlock();
  if (has_excess()) free_spares();
  std::byte* data = allocate(size);
  if (data == nullptr) {
    free_spares();
    data = allocate(size);
  }
  if (data == nullptr) {
    fail(ErrorKind::system, "out of memory: cannot allocate ", size, " bytes of ",
         kind_ == Kind::device ? "GPU memory beside the framework's" : "pinned host memory");
  }
  return wrap(data, size);
}

// Returns null when memory has run out.
std::byte* MemoryPool::allocate(size_t size) {
  DevicePointer on_device = 0;
  void* on_host = nullptr;
  const bool device = kind_ == Kind::device;
  const int result = device ? cuda().cuMemAlloc_v2.raw(&on_device, size)
                            : cuda().cuMemHostAlloc.raw(&on_host, size, 0);
  if (result == kCudaOutOfMemory) return nullptr;
  check_cuda(result, "allocating memory");
  return device ? reinterpret_cast<std::byte*>(on_device) : static_cast<std::byte*>(on_host);
}

Block MemoryPool::wrap(std::byte* data, size_t size) {
  return {data, [this, size](std::byte* returned) {
            const std::lock_guard lock(mutex_);
            spares_.insert({size, {returned, Clock::now()}});
            spare_bytes_ += size;
          }};
}

void MemoryPool::hold_until(std::shared_ptr<void> block, std::unique_ptr<CudaEvent> event) {
  const std::lock_guard lock(mutex_);
  held_.push_back({std::move(block), std::move(event)});
}

void MemoryPool::release_held() {
  std::list<Held> released;  // Outlives the lock, which dropping a block takes.
  const std::lock_guard lock(mutex_);
  for (auto next = held_.begin(); next != held_.end();) {
    const auto held = next++;
    if (held->event->is_complete()) released.splice(released.end(), held_, held);
  }
}

bool MemoryPool::has_excess() {
  const std::lock_guard lock(mutex_);
  return spare_bytes_ > kSpareBytes;
}

void MemoryPool::trim() {
  release_held();
  if (has_excess()) free_unused_since(Clock::now() - kSpareLife);
}

void MemoryPool::free_unused_since(Time limit) {
  release_held();
  std::vector<std::byte*> unused;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(spares_, [&](const auto& entry) {
      if (entry.second.since > limit) return false;
      unused.push_back(entry.second.data);
      spare_bytes_ -= entry.first;
      return true;
    });
  }
  for (std::byte* data : unused) {
    if (kind_ == Kind::device) {
      cuda().cuMemFree_v2(device_pointer(data));
    } else {
      cuda().cuMemFreeHost(data);
    }
  }
}

}  // namespace hvd::gpu
