#include "runtime/engine/desk.h"

namespace hvd {

void Desk::submit(const OperationPtr& op, bool numbered, bool wait_follows) {
  Request& request = op->request;
  const std::lock_guard lock(mutex_);
  if (numbered) append_text(request.name, ++unnamed_[static_cast<size_t>(request.kind)]);
  if (failure_) {
    note_harm();
    throw op->failure_from(*failure_);
  }
  if (!in_flight_.emplace(request.name, op).second) {
    fail(ErrorKind::invalid_argument, "'", request.name,
         "' is already in flight on this rank. Wait for it first, or use another name");
  }
  tracer_.submitted(*op);
  unposted_.push_back(op);
  call_driver(wait_follows);
}

void Desk::request_turn(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
  turns_.push_back(serial);
  has_turns_.store(true, std::memory_order_release);
  call_driver(false);
}

void Desk::call_driver(bool wait_follows) {
  has_news_.store(true, std::memory_order_release);
  if (driven_) {
    wake_driver_();
  } else if (!wait_follows) {
    needed_ = true;
    progress_thread_.notify_one();
  }
}

void Desk::nudge() {
  const std::lock_guard lock(mutex_);
  needed_ = true;
  if (!driven_) progress_thread_.notify_one();
}

bool Desk::take_role_for(const Operation& op, Time deadline) {
  const auto has_left = [&] { return op.stage() != Operation::Stage::submitted; };
  std::unique_lock lock(mutex_);
  wait_until(callers_, lock, deadline, [&] { return !driven_ || has_left(); });
  if (driven_ || has_left()) return false;
  driven_ = true;
  needed_ = false;
  return true;
}

bool Desk::take_role_when_needed() {
  std::unique_lock lock(mutex_);
  for (;;) {
    const bool alarmed = alarm_ != kNever && Clock::now() >= alarm_;
    if (alarmed) {
      alarm_ = kNever;
      needed_ = true;
    }
    if (!driven_ && (needed_ || failure_)) break;
    wait_until(progress_thread_, lock, alarm_);
  }
  needed_ = false;
  driven_ = !failure_;
  return driven_;
}

void Desk::leave_role(bool unfinished, Time alarm) {
  const std::lock_guard lock(mutex_);
  driven_ = false;
  needed_ = needed_ || unfinished || !in_flight_.empty() || !turns_.empty();
  // An alarm is only ever brought forward: one that proves needless costs a single wake-up.
  if (needed_ || failure_ || alarm < alarm_) progress_thread_.notify_one();
  alarm_ = std::min(alarm_, alarm);
  callers_.notify_all();
}

bool Desk::is_empty() {
  const std::lock_guard lock(mutex_);
  return in_flight_.empty() && turns_.empty();
}

void Desk::take_news(std::vector<OperationPtr>& operations, std::vector<uint64_t>& turns) {
  operations.clear();
  turns.clear();
  const std::lock_guard lock(mutex_);
  operations.swap(unposted_);
  turns.swap(turns_);
  has_news_.store(false, std::memory_order_relaxed);
  has_turns_.store(false, std::memory_order_relaxed);
}

OperationPtr Desk::find(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return in_flight_.at(name);
}

std::string Desk::some_name() {
  const std::lock_guard lock(mutex_);
  return in_flight_.empty() ? "a round of agreement" : std::string(in_flight_.begin()->first);
}

void Desk::release(std::span<const OperationPtr> operations, Operation::Stage stage,
                   const Error* error) {
  const std::lock_guard lock(mutex_);
  for (const OperationPtr& op : operations) {
    tracer_.ended(*op);
    // A joined rank's stand-in is not in flight, though an operation of its name may be.
    const auto entry = in_flight_.find(op->request.name);
    if (entry != in_flight_.end() && entry->second == op) in_flight_.erase(entry);
    if (error != nullptr) {
      op->fail(*error);
    } else {
      op->advance(stage);
    }
  }
  callers_.notify_all();
}

void Desk::restart_numbering() {
  const std::lock_guard lock(mutex_);
  unnamed_ = {};
}

void Desk::note_harm() {
  if (on_harm_) std::exchange(on_harm_, nullptr)();
}

void Desk::fail_all(const Error& error, std::function<void()> on_harm) {
  const std::lock_guard lock(mutex_);
  failure_ = error;
  on_harm_ = std::move(on_harm);
  if (!in_flight_.empty()) note_harm();
  for (const auto& [name, op] : in_flight_) {
    tracer_.ended(*op);
    op->fail_because(error);
  }
  in_flight_.clear();
  unposted_.clear();
  turns_.clear();
  callers_.notify_all();
}

}  // namespace hvd
