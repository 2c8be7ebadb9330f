#include "runtime/gpu/launch_queue.h"

#include <algorithm>
#include <utility>

namespace hvd::gpu {

void LaunchQueue::deliver(BatchPtr batch) {
  auto& batches = waiting_[batch->route->context_id];
  batches.push_back(std::move(batch));
}

BatchPtr LaunchQueue::next() const {
  if (grants_.empty()) return nullptr;
  const auto batches = waiting_.find(grants_.front());
  return batches != waiting_.end() ? batches->second.front() : nullptr;
}

void LaunchQueue::pop() {
  const auto batches = waiting_.find(grants_.front());
  batches->second.pop_front();
  if (batches->second.empty()) waiting_.erase(batches);
  grants_.pop_front();
}

std::vector<BatchPtr> LaunchQueue::take_ungranted() {
  std::vector<BatchPtr> taken;
  for (auto& [context_id, batches] : waiting_) {
    const auto grants = static_cast<size_t>(std::ranges::count(grants_, context_id));
    for (; batches.size() > grants; batches.pop_back()) taken.push_back(std::move(batches.back()));
  }
  std::erase_if(waiting_, [](const auto& entry) { return entry.second.empty(); });
  return taken;
}

std::vector<BatchPtr> LaunchQueue::take_all() {
  grants_.clear();
  return take_ungranted();
}

void LaunchQueue::drop_grants_without_batch() {
  std::map<uint64_t, size_t> seen;
  for (const uint64_t context_id : std::exchange(grants_, {})) {
    const auto batches = waiting_.find(context_id);
    if (batches != waiting_.end() && seen[context_id]++ < batches->second.size()) grant(context_id);
  }
}

}  // namespace hvd::gpu
