#include "runtime/gpu/launch_queue.h"

#include <algorithm>
#include <utility>

namespace hvd::gpu {

void TurnQueue::deliver(BatchPtr batch) {
  auto& batches = waiting_[batch->route->serial];
  batches.push_back(std::move(batch));
}

BatchPtr TurnQueue::next() const {
  if (turns_.empty()) return nullptr;
  const auto batches = waiting_.find(turns_.front());
  return batches != waiting_.end() ? batches->second.front() : nullptr;
}

void TurnQueue::pop() {
  const auto batches = waiting_.find(turns_.front());
  batches->second.pop_front();
  if (batches->second.empty()) waiting_.erase(batches);
  turns_.pop_front();
}

std::vector<BatchPtr> TurnQueue::take_those_without_turn() {
  std::vector<BatchPtr> taken;
  for (auto& [serial, batches] : waiting_) {
    const auto turns = static_cast<size_t>(std::ranges::count(turns_, serial));
    for (; batches.size() > turns; batches.pop_back()) taken.push_back(std::move(batches.back()));
  }
  std::erase_if(waiting_, [](const auto& entry) { return entry.second.empty(); });
  return taken;
}

std::vector<BatchPtr> TurnQueue::take_all() {
  turns_.clear();
  return take_those_without_turn();
}

void TurnQueue::drop_turns_without_batch() {
  std::map<uint64_t, size_t> seen;
  for (const uint64_t serial : std::exchange(turns_, {})) {
    const auto batches = waiting_.find(serial);
    if (batches != waiting_.end() && seen[serial]++ < batches->second.size()) grant(serial);
  }
}

}  // namespace hvd::gpu
