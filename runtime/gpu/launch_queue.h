#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "runtime/gpu/batch.h"

namespace hvd::gpu {

// Puts the batches of all sets in the order of their turns. A turn may come before its batch.
class LaunchQueue {
 public:
  void deliver(BatchPtr batch);
  void grant(uint64_t context_id) { grants_.push_back(context_id); }

  // The batch whose turn it is. Null if there is no turn, or if its batch has yet to come.
  [[nodiscard]] BatchPtr next() const;
  void pop();

  [[nodiscard]] bool has_grants() const { return !grants_.empty(); }
  [[nodiscard]] bool has_batches_of(uint64_t context_id) const {
    return waiting_.contains(context_id);
  }

  std::vector<BatchPtr> take_ungranted();
  std::vector<BatchPtr> take_all();
  // For when no more batches can come.
  void drop_grants_without_batch();

 private:
  std::deque<uint64_t> grants_;
  std::map<uint64_t, std::deque<BatchPtr>> waiting_;  // By serial; no entry is empty.
};

}  // namespace hvd::gpu
