#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/base/clock.h"
#include "runtime/gpu/device/cuda_event.h"

namespace hvd::gpu {

// Dropping the last reference gives the memory back to its pool at once and calls nothing in CUDA,
// so whoever queues work on a block holds it until that work is done.
using Block = std::shared_ptr<std::byte>;

// Keeps memory for reuse, because freeing it waits for everything on the device. The pool's context
// must be current in every call, and the pool must outlive its blocks.
class MemoryPool {
 public:
  enum class Kind { device, pinned_host };

  explicit MemoryPool(Kind kind) : kind_(kind) {}

  // The block's size is `bytes` rounded up to a multiple of 512, or more.
  Block take(size_t bytes);
  // Holds a block on behalf of work on somebody else's stream.
  void hold_until(std::shared_ptr<void> block, std::unique_ptr<CudaEvent> event);
  // Frees the spare blocks that have been unused for a while, if they add up to much.
  void trim();
  void free_spares() { free_unused_since(kNever); }

 private:
  struct Spare {
    std::byte* data;
    Time since;
  };
  struct Held {
    std::shared_ptr<void> block;
    std::unique_ptr<CudaEvent> event;
  };

  std::byte* allocate(size_t size);
  Block wrap(std::byte* data, size_t size);
  bool has_excess();
  void release_held();
  void free_unused_since(Time limit);

  const Kind kind_;
  std::mutex mutex_;
  std::multimap<size_t, Spare> spares_;  // By size.
  size_t spare_bytes_ = 0;
  std::list<Held> held_;
};

}  // namespace hvd::gpu
