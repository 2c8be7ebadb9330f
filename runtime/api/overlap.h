// Tensors that share memory, as tied weights do.
//
// Algorithms read, and write partial results, in any order. So memory that one tensor's result goes
// to must be no other tensor's input or output, within an operation or between two in flight.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

#include "runtime/engine/operation.h"

namespace hvd {

// Marks the tensors of a group that only repeat an earlier one, and throws for any other overlap.
// On the CPU a repeat gets memory of its own at once; on a GPU the backend sees to that.
void separate_repeats(Operation& op);

// The memory of operations that the program has submitted, and not yet seen end. Going by what the
// program has seen makes the outcome independent of how fast the operations run.
class BuffersInUse {
 public:
  // Throws if the operation conflicts with one of those.
  void check(const Operation& op) {
    if (count_.load(std::memory_order_relaxed) != 0) check_each(op);
  }
  void add(const Operation& op);
  void remove(const Operation& op);
  // Call this once the runtime has shut down, and so touches no buffer any more.
  void clear();

 private:
  struct Use {
    uintptr_t end = 0;
    bool is_written = false;
    const Operation* op = nullptr;
  };

  void check_each(const Operation& op);

  std::atomic<size_t> count_ = 0;
  std::mutex mutex_;
  // Ranges are filed by their length's bit width, which bounds a search, and then by start.
  std::map<int, std::multimap<uintptr_t, Use>> uses_;
};

}  // namespace hvd
