#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "runtime/gpu/batch.h"

namespace hvd::gpu {

// Puts the batches of all sets in the order of their grants. A grant may come before its batch.
class LaunchQueue {
 public:
  void deliver(BatchPtr batch) {
    auto& batches = waiting_[batch->route->context_id];
    batches.push_back(std::move(batch));
  }
  void grant(uint64_t context_id) { grants_.push_back(context_id); }

  // Returns the oldest grant's batch, or null if there is no grant or its batch has yet to come.
  [[nodiscard]] BatchPtr next() const {
    if (grants_.empty()) return nullptr;
    const auto batches = waiting_.find(grants_.front());
    return batches != waiting_.end() ? batches->second.front() : nullptr;
  }
  void pop() {
    const auto batches = waiting_.find(grants_.front());
    batches->second.pop_front();
    if (batches->second.empty()) waiting_.erase(batches);
    grants_.pop_front();
  }

  [[nodiscard]] bool has_grants() const { return !grants_.empty(); }
  [[nodiscard]] bool has_batches_of(uint64_t context_id) const {
    return waiting_.contains(context_id);
  }

  std::vector<BatchPtr> take_ungranted() {
    std::vector<BatchPtr> taken;
    for (auto& [context_id, batches] : waiting_) {
      const auto grants = static_cast<size_t>(std::ranges::count(grants_, context_id));
      for (; batches.size() > grants; batches.pop_back())
        taken.push_back(std::move(batches.back()));
    }
    std::erase_if(waiting_, [](const auto& entry) { return entry.second.empty(); });
    return taken;
  }
  std::vector<BatchPtr> take_all() {
    grants_.clear();
    return take_ungranted();
  }
  // Call this when no more batches can come.
  void drop_grants_without_batch() {
    std::map<uint64_t, size_t> seen;
    for (const uint64_t context_id : std::exchange(grants_, {})) {
      const auto batches = waiting_.find(context_id);
      if (batches != waiting_.end() && seen[context_id]++ < batches->second.size())
        grant(context_id);
    }
  }

 private:
  std::deque<uint64_t> grants_;
  std::map<uint64_t, std::deque<BatchPtr>> waiting_;  // By context id; no entry is empty.
};

}  // namespace hvd::gpu
