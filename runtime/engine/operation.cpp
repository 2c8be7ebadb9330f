#include "runtime/engine/operation.h"

namespace hvd {

void Operation::advance(Stage stage) {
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
