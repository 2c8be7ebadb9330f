#include "runtime/gpu/pipeline.h"

#include <algorithm>

#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/gpu/issuer.h"
#include "runtime/gpu/polling.h"

namespace hvd::gpu {
namespace {

// An aborted kernel stops waiting and passes on whatever it holds, which a peer may take for a
// result. So the news of a failure gets this much of a start on the abort.
constexpr auto kHeadStart = std::chrono::milliseconds(50);

// Without HOROVOD_STALL_SHUTDOWN_TIME_SECONDS, a hang is an error after this many warning periods.
constexpr int kStallPeriods = 10;

std::atomic<bool> process_is_stuck = false;

Error during(const Batch* batch, const std::exception& cause) {
  if (batch == nullptr) return {ErrorKind::system, cat("a GPU failed: ", cause.what())};
  return {ErrorKind::system, cat(batch->describe(), ": ", cause.what())};
}

}  // namespace

void Pipeline::check_process() {
  if (process_is_stuck) {
    hvd::fail(ErrorKind::system,
              "this process cannot use its GPU again, because NCCL could not be aborted");
  }
}

Gpu* Pipeline::home(int offered_ordinal) {
  Gpu* const offered = offered_ordinal >= 0 ? &Gpu::get(offered_ordinal) : nullptr;
  const std::lock_guard lock(mutex_);
  if (gpu_ == nullptr && offered != nullptr) {
    gpu_ = offered;
    issuer_ = start_thread("hvd-gpu-issue", [self = shared_from_this()] { self->issue(); });
    watcher_ = start_thread("hvd-gpu-watch", [self = shared_from_this()] { self->watch(); });
  }
  return gpu_;
}

void Pipeline::deliver(const BatchPtr& batch) {
  const std::lock_guard lock(mutex_);
  if (const Error* error = failure_->get()) return batch->end(error);
  const Route& route = *batch->route;
  queue_.deliver(batch);
  if (drain_reason_) {
    for (const BatchPtr& late : queue_.take_those_without_turn()) late->end(&*drain_reason_);
  } else if (!route.communicator) {
    queue_.grant(route.serial);
  }
  if (queue_.next()) issuer_wake_.notify_all();
}

void Pipeline::grant(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  if (drain_reason_ || failure_->get() != nullptr) return;
  queue_.grant(serial);
  if (queue_.next()) issuer_wake_.notify_all();
}

bool Pipeline::takes_turns() {
  const std::lock_guard lock(mutex_);
  return !drain_reason_ && failure_->get() == nullptr;
}

void Pipeline::forget(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  if (communicators_.contains(serial) || queue_.has_batches_of(serial)) forgotten_.insert(serial);
  watcher_wake_.notify_all();
}

bool Pipeline::has_batches_of(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  return queue_.has_batches_of(serial);
}

void Pipeline::drain(const Error& reason) {
  const std::lock_guard lock(mutex_);
  if (drain_reason_) return;
  drain_reason_ = reason;
  // A rank that has left aborts its kernels after this long, and no result can be trusted then.
  if (!peer_has_died_) {
    failure_due_ = Clock::now() + settings_.failure_timeout;
    coming_failure_ =
        Error(ErrorKind::aborted,
              cat(reason.what(), ", and the GPUs' last operations did not finish within ",
                  whole_seconds(settings_.failure_timeout), " s"));
  }
  for (const BatchPtr& batch : queue_.take_those_without_turn()) batch->end(&reason);
  issuer_wake_.notify_all();
  watcher_wake_.notify_all();
}

void Pipeline::fail(const Error& error, bool raise_alarm) {
  std::vector<BatchPtr> untouched;
  {
    const std::lock_guard lock(mutex_);
    if (!failure_->set(error)) return;
    untouched = queue_.take_all();
    issuer_wake_.notify_all();
    watcher_wake_.notify_all();
  }
  if (raise_alarm) {
    // The program may be past its wait for the operation, and would not hear of this for a while.
    log(LogLevel::error, error.what());
    alarms_.failed(error);
  }
  for (const BatchPtr& batch : untouched) batch->end(&error);
}

void Pipeline::fail_soon(const Error& error) {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty()) {
    lock.unlock();
    fail(error, false);
  } else if (!std::exchange(peer_has_died_, true)) {
    coming_failure_ = error;
    failure_due_ = Clock::now() + kHeadStart / 2;
  }
}

void Pipeline::stop() {
  drain(Error(ErrorKind::aborted, "this rank has shut the runtime down"));
  std::unique_lock lock(mutex_);
  if (gpu_ == nullptr) return;
  queue_.drop_turns_without_batch();
  issuer_wake_.notify_all();
  watcher_wake_.notify_all();
  lock.unlock();
  watcher_.join();
  lock.lock();
  const Duration patience = process_is_stuck ? Duration::zero() : settings_.failure_timeout;
  const bool ended = watcher_wake_.wait_for(lock, patience, [&] { return memory_is_freed_; });
  lock.unlock();
  if (ended) {
    issuer_.join();
  } else {
    issuer_.detach();
  }
}

// ---- The issuing thread ----

void Pipeline::issue() {
  try {
    Issuer issuer(*gpu_, [this] { failure_->throw_if_set(); });
    while (issue_next(issuer)) {
    }
  } catch (const std::exception& error) {
    fail(during(nullptr, error), true);
  }
  std::unique_lock lock(mutex_);
  issuer_is_done_ = true;
  // A launch that NCCL has deferred points into this thread's storage until it has been aborted.
  issuer_wake_.wait(lock, [&] { return watcher_is_done_; });
  if (process_is_stuck) return;
  lock.unlock();
  for (Gpu* gpu : Gpu::in_use()) gpu->free_spare_memory();
  lock.lock();
  memory_is_freed_ = true;
  watcher_wake_.notify_all();
}

bool Pipeline::issue_next(Issuer& issuer) {
  std::unique_lock lock(mutex_);
  issuer_wake_.wait(lock, [&] {
    return failure_->get() != nullptr || queue_.next() || (drain_reason_ && !queue_.has_turns());
  });
  const BatchPtr batch = queue_.next();
  if (!batch) return false;
  const Route& route = *batch->route;
  const bool is_new =
      route.communicator && communicators_.emplace(route.serial, route.communicator).second;
  try {
    // The batch stays in the queue meanwhile, where a failure can end it at once.
    if (is_new) {
      watcher_wake_.notify_all();
      lock.unlock();
      issuer.connect(route);
      lock.lock();
      if (failure_->get() != nullptr) return false;
    }
    queue_.pop();
    in_flight_.push_back(batch);
    if (in_flight_.size() == 1) watcher_wake_.notify_all();
    lock.unlock();
    const auto done = issuer.issue(*batch);
    lock.lock();
    if (failure_->get() != nullptr) return false;
    batch->done = done;
    for (const OperationPtr& op : batch->operations) Work::mark_issued(*op, done);
    return true;
  } catch (const std::exception& error) {
    if (lock) lock.unlock();
    fail(during(batch.get(), error), true);
    return false;
  }
}

// ---- The watching thread ----

void Pipeline::watch() {
  std::optional<Gpu::Scope> scope;
  try {
    scope.emplace(*gpu_);
    watch_batches();
  } catch (const std::exception& error) {
    fail(during(nullptr, error), true);
  }
  if (failure_->get() != nullptr) {
    abort();
  } else if (!close_communicators(Clock::now() + settings_.failure_timeout)) {
    log(LogLevel::warning, "NCCL is slow to close its communicators; going on without waiting");
  }
  const std::lock_guard lock(mutex_);
  watcher_is_done_ = true;
  issuer_wake_.notify_all();
}

// Returns on a failure, or when draining is complete.
void Pipeline::watch_batches() {
  Time last_progress = Clock::now();
  Time last_check = last_progress;
  Stall stall{last_progress};
  std::unique_lock lock(mutex_);
  while (failure_->get() == nullptr) {
    if (Clock::now() >= failure_due_ || (peer_has_died_ && in_flight_.empty())) {
      const Error error = *coming_failure_;
      const bool is_news = !peer_has_died_;
      lock.unlock();
      return fail(error, is_news);
    }
    close_forgotten_sets();
    if (in_flight_.empty() && !queue_.has_turns()) {
      if (drain_reason_) return;
      watcher_wake_.wait(lock);
      stall = {last_progress = Clock::now()};
      continue;
    }
    const BatchPtr oldest = in_flight_.empty() ? queue_.next() : in_flight_.front();
    const bool issued = oldest && oldest->done;
    lock.unlock();
    try {
      if (issued && retire(oldest)) {
        stall = {last_progress = Clock::now()};
        lock.lock();
        continue;
      }
      if (Clock::now() - last_check >= kCheckpointInterval) {
        last_check = Clock::now();
        check_health(oldest.get(), stall);
      }
    } catch (const Error& error) {
      return fail(during(oldest.get(), error), true);
    }
    lock.lock();
    watcher_wake_.wait_for(lock, polling_pause(Clock::now() - last_progress));
  }
}

// Ends the oldest batch if the stream has passed it, and if that means that it has succeeded.
bool Pipeline::retire(const BatchPtr& batch) {
  if (!batch->done->reached()) return false;
  if (batch->route->communicator) batch->route->communicator->check();
  {
    const std::lock_guard lock(mutex_);
    if (failure_->get() != nullptr) return false;
    in_flight_.pop_front();
  }
  batch->scratch.clear();
  batch->end(nullptr);
  return true;
}

// Another rank's GPU may be far behind for good reasons, so a long wait gets the patience of a
// stall.
void Pipeline::check_health(const Batch* oldest, Stall& stall) {
  if (oldest != nullptr && oldest->route->communicator) oldest->route->communicator->check();
  const Time now = Clock::now();
  if (oldest != nullptr && !oldest->inputs_are_ready()) stall = {now};
  const Duration waited = now - stall.since;
  const auto exceeds = [&](Duration limit) { return limit != Duration::zero() && waited > limit; };
  const auto symptom = [&] {
    return cat("NCCL has made no progress for ", whole_seconds(waited),
               " s, although all ranks have submitted the operation. Another rank's GPU is busy or "
               "has hung, or NCCL's network has failed; NCCL_DEBUG=INFO shows more");
  };
  if (exceeds(settings_.stall_shutdown != Duration::zero()
                  ? settings_.stall_shutdown
                  : kStallPeriods * settings_.stall_warning)) {
    hvd::fail(ErrorKind::system, symptom());
  }
  if (exceeds(settings_.stall_warning) && oldest != nullptr &&
      !std::exchange(stall.reported, true)) {
    log(LogLevel::warning, cat(oldest->describe(), ": ", symptom()));
  }
}

void Pipeline::close_forgotten_sets() {
  std::erase_if(forgotten_, [&](uint64_t serial) {
    const auto is_its = [&](const BatchPtr& batch) { return batch->route->serial == serial; };
    if (queue_.has_batches_of(serial) || std::ranges::any_of(in_flight_, is_its)) return false;
    std::erase_if(communicators_, [](const auto& entry) { return entry.second->closed(); });
    if (communicators_.contains(serial)) communicators_.at(serial)->begin_close(false);
    return true;
  });
}

// Aborts them if there is a failure. False at the deadline.
bool Pipeline::close_communicators(Time deadline) {
  std::unique_lock lock(mutex_);
  const auto communicators = communicators_;
  lock.unlock();
  bool closed = false;
  poll_until([&] {
    closed = true;
    for (const auto& [serial, communicator] : communicators) {
      communicator->begin_close(failure_->get() != nullptr);
      closed = closed && communicator->closed();
    }
    return closed || Clock::now() > deadline;
  });
  return closed;
}

bool Pipeline::device_is_quiet() const {
  return issuer_is_done_ && cuda().cuStreamQuery.raw(gpu_->collective_stream()) != kCudaNotReady;
}

// Whoever sees an operation fail may reuse its buffers, so the stream must be done with them first.
// The deadline leaves time to report within the failure timeout.
void Pipeline::abort() {
  const Error& error = *failure_->get();
  const Time deadline = Clock::now() + settings_.failure_timeout / 2;
  if (cuda().cuStreamQuery.raw(gpu_->collective_stream()) == kCudaNotReady) {
    std::this_thread::sleep_for(kHeadStart);
  }
  close_communicators(deadline);
  poll_until([&] { return device_is_quiet() || Clock::now() > deadline; });
  const bool stuck = !device_is_quiet();
  if (stuck) process_is_stuck = true;

  std::unique_lock lock(mutex_);
  const auto batches = std::exchange(in_flight_, {});
  lock.unlock();
  if (stuck) {
    const std::string text =
        cat("NCCL could not be aborted, so this process cannot recover from: ", error.what());
    log(LogLevel::error, text);
    alarms_.stuck(text);
  }
  for (const BatchPtr& batch : batches) batch->end(&error);
}

}  // namespace hvd::gpu
