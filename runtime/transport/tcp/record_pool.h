#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace hvd {

// Memory for records. Large buffers are reused, last freed first, because the allocator would give
// their pages back to the kernel, and because the last one is still in cache. For any thread.
class RecordPool {
 public:
  struct Release {
    RecordPool* pool;  // Null for a small buffer.
    void operator()(std::byte* memory) const {
      std::unique_ptr<std::byte[]> owned(memory);
      if (pool == nullptr) return;
      const std::lock_guard lock(pool->mutex_);
      if (pool->free_.size() < kMaxFree) pool->free_.push_back(std::move(owned));
    }
  };
  using Buffer = std::unique_ptr<std::byte[], Release>;

  // The pool must outlive its buffers.
  explicit RecordPool(size_t max_bytes) : max_bytes_(max_bytes) { free_.reserve(kMaxFree); }

  Buffer take(size_t bytes) {
    if (bytes < max_bytes_ / 3) return {new std::byte[bytes], {nullptr}};
    const std::lock_guard lock(mutex_);
    if (free_.empty()) return {new std::byte[max_bytes_], {this}};
    Buffer buffer(free_.back().release(), {this});
    free_.pop_back();
    return buffer;
  }

 private:
  static constexpr size_t kMaxFree = 64;

  const size_t max_bytes_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<std::byte[]>> free_;
};

}  // namespace hvd
