#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "common/fd.h"

namespace hvd {

// A program's memory that the other ranks of its host can map, from hvd_alloc_shared. Blocks belong
// to the process and know nothing of jobs, so they outlast every Runtime.
class SharedBlock {
 public:
  static std::byte* allocate(size_t bytes);
  // The block goes when its last operation has. Throws unless allocate() returned `memory`.
  static void release(const void* memory);
  // Returns the block that holds all of this range and is still shared, or null.
  static std::shared_ptr<SharedBlock> containing(const void* begin, size_t bytes);

  explicit SharedBlock(size_t bytes);
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock();

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] bool is_shared() const { return shared_.load(); }

  // Makes the memory this process's own for good, at the same address and with the same contents.
  // Other threads may be writing to it meanwhile. It is how a rank leaves an operation in which
  // others may still be at work: they neither write to its memory afterwards, nor see it change.
  void make_private() noexcept;

 private:
  struct Registry;
  static Registry& registry();
  bool map_privately() noexcept;

  Fd file_;
  size_t bytes_;
  std::byte* data_;
  std::atomic<bool> shared_{true};
};

}  // namespace hvd
