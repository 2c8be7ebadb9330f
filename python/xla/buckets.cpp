#include "python/xla/buckets.h"

#include <vector>

#include "python/xla/failure.h"

namespace hvd::xla {

// The instance is never destroyed: XLA's threads may be running while the process exits.
StartedBuckets& StartedBuckets::instance() {
  static auto* const buckets = new StartedBuckets;
  return *buckets;
}

void StartedBuckets::add(const Key& key, int32_t bucket, Operation op) {
  const std::lock_guard lock(mutex_);
  started_[key].emplace(bucket, std::move(op));
}

Operation StartedBuckets::take(const Key& key, int32_t bucket) {
  const std::lock_guard lock(mutex_);
  const auto found = started_.find(key);
  if (found == started_.end() || !found->second.contains(bucket)) {
    throw Failure(HVD_INVALID_ARGUMENT, "two threads have called '" + key.second +
                                            "' at the same time; give each a name of its own");
  }
  Operation op = std::move(found->second.extract(bucket).mapped());
  if (found->second.empty()) started_.erase(found);
  return op;
}

void StartedBuckets::abandon(const Key& key, void* stream) {
  std::unique_lock lock(mutex_);
  const auto remaining = started_.extract(key);
  lock.unlock();
  if (remaining.empty()) return;
  for (const auto& [bucket, op] : remaining.mapped()) {
    hvd_wait_on_stream(op.get(), stream, HVD_FOREVER);
  }
}

void StartedBuckets::wait_for_all() {
  std::vector<Operation> ops;
  std::unique_lock lock(mutex_);
  for (const auto& [key, buckets] : started_) {
    for (const auto& [bucket, op] : buckets) ops.push_back(op);
  }
  lock.unlock();  // Another thread may have to start buckets before other ranks send these.
  for (const Operation& op : ops) hvd_wait(op.get(), HVD_FOREVER);
}

}  // namespace hvd::xla
