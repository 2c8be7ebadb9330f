#include "runtime/engine/operation.h"

namespace hvd {

void Operation::reset() {
  request.name.clear();
  request.numbers.clear();
  request.reduce_op = ReduceOp::sum;
  request.prescale = request.postscale = 1;
  request.root_rank = 0;
  buffers.clear();
  rows_by_member.clear();
  received_splits.clear();
  last_joined_rank = -1;
  error_.reset();
  stage_.store(Stage::submitted, std::memory_order_relaxed);
}

void Operation::advance(Stage stage) {
  // Only its driver moves a CPU operation.
  if (!request.on_device) return stage_.store(stage, std::memory_order_release);
  const std::lock_guard lock(mutex_);
  if (stage > this->stage()) stage_.store(stage, std::memory_order_release);
  advanced_.notify_all();
}

void Operation::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (stage() == Stage::ended) return;
  error_ = error;
  stage_.store(Stage::ended, std::memory_order_release);
  advanced_.notify_all();
}

bool Operation::wait_for(Stage stage, Time deadline) {
  if (this->stage() >= stage) return true;
  std::unique_lock lock(mutex_);
  wait_until(advanced_, lock, deadline, [&] { return this->stage() >= stage; });
  return this->stage() >= stage;
}

}  // namespace hvd
