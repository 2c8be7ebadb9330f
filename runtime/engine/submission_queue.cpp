#include "runtime/engine/submission_queue.h"

namespace hvd {

namespace {

// Operations that nobody waits for go out after this long, or once they have this many bytes.
constexpr std::chrono::microseconds kLingerTime{500};
constexpr size_t kLingerBytes = size_t{512} << 10;
// A rank that is this far ahead of the others waits for them, which bounds what all must keep.
constexpr size_t kMostLaunchesAhead = 256;

}  // namespace

bool Desk::submit(const OperationPtr& op, bool numbered, Wait wait, DeviceBackend* launcher) {
  Request& request = op->request;
  const std::lock_guard lock(mutex_);
  if (numbered) append_text(request.name, ++unnamed_[static_cast<size_t>(request.kind)]);
  if (failure_) {
    note_harm();
    throw op->failure_from(*failure_);
  }
  if (!in_flight_.add(op)) {
    fail(ErrorKind::invalid_argument, "'", request.name,
         "' is already in flight on this rank. Wait for it first, or use another name");
  }
  tracer_.submitted(*op);
  if (launcher != nullptr && launch_ahead(op, *launcher)) {
    wait = Wait::later;
  } else if (request.on_device || request.kind == OpKind::join ||
             request.kind == OpKind::change_sets) {
    ++unplaced_;
  }
  unposted_.push_back(op);
  if (wait == Wait::now && !driven_) {
    take_role();
    return true;
  }
  has_news_.store(true, std::memory_order_release);
  if (driven_) {
    // A driver that knows of earlier news is busy with a round, and will come back for both.
    if (unposted_.size() == 1) wake_driver_();
  } else if (wait == Wait::later) {
    call_progress_thread(*op);
  }
  return false;
}

bool Desk::launch_ahead(const OperationPtr& op, DeviceBackend& launcher) {
  if (unplaced_ > 0 || launched_.size() >= kMostLaunchesAhead || !predictor_.expects(op->request) ||
      !launcher.launch_ahead(op)) {
    return false;
  }
  predictor_.record(op->request);
  in_flight_.remove(*op);
  launched_.push_back(op);
  return true;
}

bool Desk::await_launches(bool (*wanted)(const Operation&), Time deadline) {
  const auto agreed = [&] {
    return std::ranges::none_of(launched_, [&](const OperationPtr& op) { return wanted(*op); });
  };
  std::unique_lock lock(mutex_);
  wait_until(callers_, lock, deadline, agreed);
  return agreed();
}

void Desk::call_progress_thread(const Operation& op) {
  if (!op.launched_ahead) unposted_bytes_ += op.request.bytes();
  if ((op.request.on_device && !op.launched_ahead) || unposted_bytes_ >= kLingerBytes) {
    needed_ = true;
  } else if (linger_until_ == kNever) {
    linger_until_ = Clock::now() + kLingerTime;
  } else {
    return;
  }
  progress_thread_.notify_one();
}

void Desk::request_turn(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
  turns_.push_back(serial);
  has_turns_.store(true, std::memory_order_release);
  has_news_.store(true, std::memory_order_release);
  if (driven_) return wake_driver_();
  needed_ = true;
  progress_thread_.notify_one();
}

void Desk::take_role() {
  driven_ = true;
  needed_ = false;
  collect_news();
}

void Desk::collect_news() {
  if (collected_.empty()) {
    collected_.swap(unposted_);
  } else {
    std::ranges::move(unposted_, std::back_inserter(collected_));
    unposted_.clear();
  }
  unposted_bytes_ = 0;
  has_news_.store(!turns_.empty(), std::memory_order_relaxed);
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
  take_role();
  return true;
}

bool Desk::take_role_when_needed() {
  std::unique_lock lock(mutex_);
  for (;;) {
    const Time now = Clock::now();
    if (now >= alarm_) {
      alarm_ = kNever;
      needed_ = true;
    }
    if (now >= linger_until_) {
      linger_until_ = kNever;
      needed_ = needed_ || (!driven_ && !unposted_.empty());
    }
    if (!driven_ && (needed_ || failure_)) break;
    wait_until(progress_thread_, lock, std::min(alarm_, linger_until_));
  }
  needed_ = false;
  driven_ = !failure_;
  return driven_;
}

void Desk::leave_role(bool unfinished, Time alarm) {
  const std::lock_guard lock(mutex_);
  driven_ = false;
  needed_ = needed_ || unfinished || has_operations() || !turns_.empty();
  // An alarm is only ever brought forward: one that proves needless costs a single wake-up.
  if (needed_ || failure_ || alarm < alarm_) progress_thread_.notify_one();
  alarm_ = std::min(alarm_, alarm);
  callers_.notify_all();
}

bool Desk::is_empty() {
  const std::lock_guard lock(mutex_);
  return !has_operations() && turns_.empty();
}

void Desk::take_news(std::vector<OperationPtr>& operations, std::vector<uint64_t>& turns) {
  operations.clear();
  turns.clear();
  if (has_news_.load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex_);
    turns.swap(turns_);
    has_turns_.store(false, std::memory_order_relaxed);
    collect_news();
  }
  operations.swap(collected_);
}

OperationPtr Desk::find(std::string_view name) {
  const std::lock_guard lock(mutex_);
  OperationPtr op = in_flight_.find(name);
  if (!op) fail(ErrorKind::system, "'", name, "' was agreed, but is not in flight");
  return op;
}

std::string Desk::some_name() {
  const std::lock_guard lock(mutex_);
  if (!launched_.empty()) return launched_.front()->request.name;
  return in_flight_.empty() ? "a round of agreement" : in_flight_.all()[0]->request.name;
}

void Desk::release_launched() {
  const std::lock_guard lock(mutex_);
  const OperationPtr op = std::move(launched_.at(0));
  launched_.pop_front();
  tracer_.agreed(op->request);
  tracer_.left_desk(*op);
  callers_.notify_all();
}

OperationPtr Desk::awaited_on_device(Time limit) {
  const std::lock_guard lock(mutex_);
  for (const OperationPtr& op : in_flight_.all()) {
    if (op->awaited_since() <= limit) return op;
  }
  return nullptr;
}

void Desk::note_launches(std::span<const OperationPtr> operations) {
  const std::lock_guard lock(mutex_);
  for (const OperationPtr& op : operations) {
    predictor_.record(op->request);
    if (op->device_work) --unplaced_;
  }
}

void Desk::release(std::span<const OperationPtr> operations, Operation::Stage stage,
                   const Error* error) {
  const std::lock_guard lock(mutex_);
  for (const OperationPtr& op : operations) {
    tracer_.left_desk(*op);
    in_flight_.remove(*op);
    if (op->request.kind == OpKind::join || (op->device_work && error != nullptr)) --unplaced_;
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

void Desk::forget_harm() {
  const std::lock_guard lock(mutex_);
  on_harm_ = nullptr;
}

bool Desk::fail_all(const Error& error, std::function<void()> on_harm) {
  const std::lock_guard lock(mutex_);
  failure_ = error;
  on_harm_ = std::move(on_harm);
  if (has_operations()) note_harm();
  for (const OperationPtr& op : in_flight_.all()) {
    in_flight_.remove(*op);
    tracer_.left_desk(*op);
    op->fail_because(error);
  }
  for (const OperationPtr& op : launched_) tracer_.left_desk(*op);
  collected_.clear();
  unposted_.clear();
  turns_.clear();
  callers_.notify_all();
  return !std::exchange(launched_, {}).empty();
}

}  // namespace hvd
