#include "runtime/gpu/pipeline.h"

#include <algorithm>

#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/engine/negotiation/stall.h"
#include "runtime/gpu/device/polling.h"

namespace hvd::gpu {
namespace {

// An aborted kernel stops waiting and passes on whatever it holds, which a peer may take for a
// result. So the abort notice gets this much of a start on the abort.
constexpr auto kHeadStart = std::chrono::milliseconds(50);

// A killed process's NCCL sockets close before ours, so its death notice may come this much later.
constexpr auto kDeathNoticeTimeout = std::chrono::seconds(1);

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

Gpu* Pipeline::nccl_device(int offered_ordinal) {
  Gpu* const offered = offered_ordinal >= 0 ? &Gpu::get(offered_ordinal) : nullptr;
  const std::lock_guard lock(mutex_);
  if (gpu_ == nullptr && offered != nullptr) {
    gpu_ = offered;
    launcher_.emplace(*gpu_, [this] { failure_->throw_if_set(); });
    const std::shared_ptr<Pipeline> self = shared_from_this();
    launch_thread_ = start_thread("hvd-gpu-launch", [self] { self->launch_loop(); });
    watchdog_ = start_thread("hvd-gpu-watch", [self] { self->watchdog_loop(); });
  }
  return gpu_;
}

void Pipeline::deliver(const BatchPtr& batch) {
  const std::lock_guard lock(mutex_);
  if (const Error* error = failure_->get()) return batch->end(error);
  const Route& route = *batch->route;
  queue_.deliver(batch);
  if (drain_reason_) {
    for (const BatchPtr& late : queue_.take_ungranted()) late->end(&*drain_reason_);
  } else if (!route.communicator) {
    queue_.grant(route.context_id);
  }
  if (queue_.next()) launcher_wake_.notify_all();
}

bool Pipeline::deliver_ahead(const BatchPtr& batch) {
  const std::lock_guard lock(mutex_);
  if (failure_->get() != nullptr || drain_reason_ || !may_launch_ahead_) return false;
  Operation& op = *batch->operations.front();
  op.launched_ahead = true;
  op.advance(Operation::Stage::handed_to_device);
  op.record_wait(flight_recorder::Wait::own_gpu);
  batch->agreed = false;
  unconfirmed_.push_back(batch);
  queue_.deliver(batch);
  queue_.grant(batch->route->context_id);
  return true;
}

bool Pipeline::stop_launching_ahead() {
  const std::lock_guard lock(mutex_);
  may_launch_ahead_ = false;
  // After a failure or a drain, a new batch is never launched.
  return unconfirmed_.empty() || failure_->get() != nullptr || drain_reason_;
}

void Pipeline::help_to_launch(const Operation& op) {
  std::unique_lock lock(mutex_);
  const BatchPtr next = queue_.next();
  if (!launcher_is_busy_ && next && next->operations.front().get() == &op) launch_next(lock);
  if (queue_.next() || drain_reason_ || failure_->get() != nullptr) launcher_wake_.notify_all();
}

void Pipeline::confirm_launch() {
  const std::lock_guard lock(mutex_);
  unconfirmed_.at(0)->agreed = true;
  unconfirmed_.pop_front();
}

void Pipeline::fail_after_confirmed(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_after_confirmed_) failure_after_confirmed_ = error;
  watchdog_wake_.notify_all();
}

bool Pipeline::check_results(Time deadline) {
  std::unique_lock lock(mutex_);
  const auto taken = std::find_if(in_flight_.rbegin(), in_flight_.rend(),
                                  [](const BatchPtr& batch) { return batch->result_is_taken(); });
  const BatchPtr last = taken != in_flight_.rend() ? *taken : nullptr;
  const auto is_known = [&] {
    return results_are_lost_ || std::ranges::find(in_flight_, last) == in_flight_.end();
  };
  wait_until(callers_wake_, lock, deadline, is_known);
  if (results_are_lost_) failure_->throw_if_set();
  return is_known();
}

void Pipeline::grant(uint64_t context_id) {
  const std::lock_guard lock(mutex_);
  if (drain_reason_ || failure_->get() != nullptr) return;
  queue_.grant(context_id);
  if (queue_.next()) launcher_wake_.notify_all();
}

bool Pipeline::takes_grants() {
  const std::lock_guard lock(mutex_);
  return !drain_reason_ && failure_->get() == nullptr;
}

void Pipeline::forget(uint64_t context_id) {
  const std::lock_guard lock(mutex_);
  if (communicators_.contains(context_id) || queue_.has_batches_of(context_id))
    forgotten_.insert(context_id);
  watchdog_wake_.notify_all();
}

bool Pipeline::has_batches_of(uint64_t context_id) {
  const std::lock_guard lock(mutex_);
  return queue_.has_batches_of(context_id);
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
  for (const BatchPtr& batch : queue_.take_ungranted()) batch->end(&reason);
  launcher_wake_.notify_all();
  watchdog_wake_.notify_all();
}

void Pipeline::fail(const Error& error, bool report) {
  std::vector<BatchPtr> untouched;
  {
    const std::lock_guard lock(mutex_);
    if (!failure_->set(error)) return;
    untouched = queue_.take_all();
    callers_wake_.notify_all();
    launcher_wake_.notify_all();
    watchdog_wake_.notify_all();
  }
  if (report) {
    // The program may be past its wait for the operation, and would not hear of this for a while.
    log(LogLevel::error, error.what());
    callbacks_.failed(error);
  }
  for (const BatchPtr& batch : untouched) batch->end(&error);
}

void Pipeline::fail_in(const Batch* batch, const std::exception& cause) {
  std::unique_lock lock(mutex_);
  if (dynamic_cast<const NcclNetworkError*>(&cause) != nullptr) {
    callers_wake_.wait_for(lock, kDeathNoticeTimeout,
                           [&] { return peer_has_died_ || failure_->get() != nullptr; });
  }
  const bool is_local_fault = !peer_has_died_;
  const Error error = is_local_fault ? during(batch, cause) : *coming_failure_;
  lock.unlock();
  fail(error, is_local_fault);
}

void Pipeline::fail_soon(const Error& error) {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty()) {
    lock.unlock();
    fail(error, false);
  } else if (!std::exchange(peer_has_died_, true)) {
    coming_failure_ = error;
    failure_due_ = Clock::now() + kHeadStart / 2;
    callers_wake_.notify_all();
  }
}

void Pipeline::stop() {
  drain(Error(ErrorKind::aborted, "this rank has shut the runtime down"));
  std::unique_lock lock(mutex_);
  if (gpu_ == nullptr) return;
  queue_.drop_grants_without_batch();
  launcher_wake_.notify_all();
  watchdog_wake_.notify_all();
  lock.unlock();
  watchdog_.join();
  lock.lock();
  const bool is_blocked =
      process_is_stuck || std::ranges::any_of(communicators_, [](const auto& entry) {
        return entry.second->is_left_behind();
      });
  const Duration timeout = is_blocked ? Duration::zero() : settings_.failure_timeout;
  const bool ended = watchdog_wake_.wait_for(lock, timeout, [&] { return memory_is_freed_; });
  lock.unlock();
  if (ended) {
    launch_thread_.join();
  } else {
    launch_thread_.detach();
  }
}

// ---- The launch thread ----

void Pipeline::launch_loop() {
  std::unique_lock lock(mutex_);
  for (;;) {
    launcher_wake_.wait(lock, [&] {
      return !launcher_is_busy_ && (failure_->get() != nullptr || queue_.next() ||
                                    (drain_reason_ && !queue_.has_grants()));
    });
    if (!queue_.next()) break;
    launch_next(lock);
  }
  launcher_wake_.wait(lock, [&] { return watchdog_is_done_; });
  if (process_is_stuck) return;
  launcher_.reset();
  lock.unlock();
  for (Gpu* gpu : Gpu::in_use()) gpu->free_spare_memory();
  lock.lock();
  memory_is_freed_ = true;
  watchdog_wake_.notify_all();
}

// The queue has a next batch, and no other thread is using the launcher.
void Pipeline::launch_next(std::unique_lock<std::mutex>& lock) {
  const BatchPtr batch = queue_.next();
  const Route& route = *batch->route;
  launcher_is_busy_ = true;
  try {
    // The batch stays in the queue while NCCL connects, where a failure can end it at once.
    if (route.communicator && communicators_.emplace(route.context_id, route.communicator).second) {
      watchdog_wake_.notify_all();
      lock.unlock();
      launcher_->connect(route);
      lock.lock();
      failure_->throw_if_set();
    }
    queue_.pop();
    in_flight_.push_back(batch);
    if (in_flight_.size() == 1) watchdog_wake_.notify_all();
    launching_ = true;
    lock.unlock();
    const auto done = launcher_->launch(*batch);
    lock.lock();
    failure_->throw_if_set();
    batch->done = done;
    for (const OperationPtr& op : batch->operations) Work::mark_issued(*op, done);
  } catch (const std::exception& error) {
    if (lock) lock.unlock();
    fail_in(batch.get(), error);
    lock.lock();
  }
  launching_ = false;
  launcher_is_busy_ = false;
}

// ---- The watchdog thread ----

void Pipeline::watchdog_loop() {
  std::optional<Gpu::Scope> scope;
  try {
    scope.emplace(*gpu_);
    watch_batches();
  } catch (const std::exception& error) {
    fail_in(nullptr, error);
  }
  if (failure_->get() != nullptr) {
    abort();
  } else if (!close_communicators(Clock::now() + settings_.failure_timeout)) {
    log(LogLevel::warning, "NCCL is slow to close its communicators; going on without waiting");
  }
  const std::lock_guard lock(mutex_);
  watchdog_is_done_ = true;
  launcher_wake_.notify_all();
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
      const bool is_local_fault = !peer_has_died_;
      lock.unlock();
      return fail(error, is_local_fault);
    }
    const BatchPtr oldest = in_flight_.empty() ? queue_.next() : in_flight_.front();
    const bool agreed = oldest && oldest->agreed;
    if (failure_after_confirmed_ && !agreed) {
      const Error error = *failure_after_confirmed_;
      lock.unlock();
      return fail(error, false);
    }
    close_forgotten_sets();
    if (in_flight_.empty() && !queue_.has_grants()) {
      if (drain_reason_) return;
      watchdog_wake_.wait(lock);
      stall = {last_progress = Clock::now()};
      continue;
    }
    const bool issued = agreed && oldest->done;
    lock.unlock();
    try {
      if (issued && retire(oldest)) {
        stall = {last_progress = Clock::now()};
        lock.lock();
        continue;
      }
      if (Clock::now() - last_check >= kCancelCheckInterval) {
        last_check = Clock::now();
        check_health(oldest.get(), agreed, stall);
      }
    } catch (const Error& error) {
      return fail_in(oldest.get(), error);
    }
    lock.lock();
    watchdog_wake_.wait_for(lock, polling_pause(Clock::now() - last_progress));
  }
}

// Ends the oldest batch if the stream has passed it, and if that means that it has succeeded.
bool Pipeline::retire(const BatchPtr& batch) {
  if (!batch->done->is_complete()) return false;
  if (batch->route->communicator) batch->route->communicator->check();
  {
    const std::lock_guard lock(mutex_);
    if (failure_->get() != nullptr) return false;
    in_flight_.pop_front();
    callers_wake_.notify_all();
  }
  batch->scratch.clear();
  batch->end(nullptr);
  return true;
}

// Another rank's GPU may be far behind for good reasons, so a long wait gets a stall's time limits.
// Until all ranks have submitted an operation, its stall is the engine's to report.
void Pipeline::check_health(const Batch* oldest, bool agreed, Stall& stall) {
  if (oldest != nullptr && oldest->route->communicator) oldest->route->communicator->check();
  const Time now = Clock::now();
  if (oldest != nullptr) {
    const bool is_reached = oldest->inputs_are_ready();
    if (is_reached)
      oldest->record_wait(agreed ? flight_recorder::Wait::nccl
                                 : flight_recorder::Wait::other_ranks);
    if (!is_reached || !agreed) stall = {now};
  }
  const auto exceeds = [&](Duration limit) {
    return limit != Duration::zero() && now - stall.since > limit;
  };
  const Duration shutdown = settings_.stall_shutdown != Duration::zero()
                                ? settings_.stall_shutdown
                                : kStallPeriods * settings_.stall_warning;
  if (exceeds(shutdown) || (exceeds(settings_.stall_warning) && !stall.reported)) {
    stall.since = std::max(stall.since, last_hold(settings_.hold_file, now));
  }
  const auto symptom = [&] {
    return cat("NCCL has made no progress for ", whole_seconds(now - stall.since),
               " s, although all ranks have submitted the operation. Another rank's GPU is busy or "
               "has hung, or NCCL's network has failed; NCCL_DEBUG=INFO shows more");
  };
  if (exceeds(shutdown)) {
    callbacks_.stalled(true);
    std::this_thread::sleep_for(kTimeToBeObserved);
    hvd::fail(ErrorKind::system, symptom());
  }
  if (exceeds(settings_.stall_warning) && oldest != nullptr &&
      !std::exchange(stall.reported, true)) {
    log(LogLevel::warning, cat(oldest->describe(), ": ", symptom()));
    callbacks_.stalled(false);
  }
}

void Pipeline::close_forgotten_sets() {
  std::erase_if(forgotten_, [&](uint64_t context_id) {
    const auto is_its = [&](const BatchPtr& batch) {
      return batch->route->context_id == context_id;
    };
    if (queue_.has_batches_of(context_id) || std::ranges::any_of(in_flight_, is_its)) return false;
    std::erase_if(communicators_, [](const auto& entry) { return entry.second->closed(); });
    if (communicators_.contains(context_id)) communicators_.at(context_id)->begin_close(false);
    return true;
  });
}

// Aborts the communicators instead if there is a failure. Returns false at the deadline.
bool Pipeline::close_communicators(Time deadline) {
  std::unique_lock lock(mutex_);
  const auto communicators = communicators_;
  lock.unlock();
  bool closed = false;
  poll_until([&] {
    closed = true;
    for (const auto& [context_id, communicator] : communicators) {
      communicator->begin_close(failure_->get() != nullptr);
      closed = closed && communicator->closed();
    }
    return closed || Clock::now() > deadline;
  });
  return closed;
}

void Pipeline::report_lost_results() {
  std::unique_lock lock(mutex_);
  if (std::ranges::none_of(in_flight_, &Batch::result_is_taken)) return;
  results_are_lost_ = true;
  callers_wake_.notify_all();
  lock.unlock();
  callbacks_.results_lost(*failure_->get());
}

bool Pipeline::device_is_quiet() const {
  return !launching_ && cuda().cuStreamQuery.raw(gpu_->collective_stream()) != kCudaNotReady;
}

// Whoever sees an operation fail may reuse its buffers, so the stream must be done with them first.
// The deadline leaves time to report within the failure timeout.
void Pipeline::abort() {
  const Error& error = *failure_->get();
  const Time deadline = Clock::now() + settings_.failure_timeout / 2;
  report_lost_results();
  if (cuda().cuStreamQuery.raw(gpu_->collective_stream()) == kCudaNotReady) {
    std::this_thread::sleep_for(kHeadStart);
  }
  close_communicators(deadline);
  poll_until([&] { return device_is_quiet() || Clock::now() > deadline; });
  const bool stuck = !device_is_quiet();
  if (stuck) process_is_stuck = true;

  std::unique_lock lock(mutex_);
  const auto batches = std::exchange(in_flight_, {});
  callers_wake_.notify_all();
  lock.unlock();
  if (stuck) {
    const std::string text =
        cat("NCCL could not be aborted, so this process cannot recover from: ", error.what());
    log(LogLevel::error, text);
    callbacks_.stuck(text);
  }
  for (const BatchPtr& batch : batches) batch->end(&error);
}

}  // namespace hvd::gpu
