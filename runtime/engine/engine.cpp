#include "runtime/engine/engine.h"

#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/engine/progress_engine.h"

namespace hvd {
namespace {

// A wait that ends sooner would wake the progress thread for a rank that is only a little late.
constexpr std::chrono::milliseconds kRepeatWait{1};

}  // namespace

Engine::Engine(std::unique_ptr<ProcessGroup> group, Reactor& reactor, EngineOwner& owner,
               std::string row_suffix)
    : reactor_(reactor),
      group_(std::move(group)),
      tracer_(owner.recorder(), group_->context_id(), owner.timeline(), std::move(row_suffix)),
      queue_(
          tracer_, [this] { group_->peers().local.wake_self(); },
          group_->context_id() == 0 ? std::function<bool()>()
                                    : [this] { return restart_progress_thread(); }),
      progress_(std::make_unique<ProgressEngine>(*group_, queue_, owner, tracer_)) {
  const bool is_global = group_->context_id() == 0;
  group_->listen({.on_wake_up = [this] { queue_.request_progress(); },
                  .on_abort_notice =
                      [this, &owner, is_global](const AbortNotice& notice) {
                        if (!is_global) return;
                        if (notice.orderly) progress_->on_peer_shutdown(notice.reason);
                        owner.on_abort_notice(notice);
                      },
                  .before_sleep = [this](Time since) { return progress_->watch_transfer(since); }});
  if (is_global) progress_thread_ = start_thread("hvd-progress", [this] { serve(); });
}

void Engine::serve() {
  while (queue_.lock_progress_when_needed()) progress_->run(nullptr, kNever);
}

// Without a thread, operations still run when their callers wait, and the next one tries again.
bool Engine::restart_progress_thread() {
  if (progress_thread_.joinable()) progress_thread_.join();
  try {
    progress_thread_ = start_thread("hvd-progress", [this] { serve(); }, Duration::zero());
  } catch (const LimitReached& error) {
    if (!std::exchange(has_warned_, true)) {
      log(LogLevel::warning, cat("a process set cannot work in the background: ", error.what()));
    }
  }
  return progress_thread_.joinable();
}

Engine::~Engine() {
  close("the runtime could not start", {.reason = "a rank could not start"});
}

void Engine::run(const OperationPtr& op, bool numbered) {
  if (queue_.submit(op, numbered, WaitHint::now)) return progress_->run(op.get(), kNever);
  help(*op, kNever);
}

void Engine::submit_repeat(const OperationPtr& op, bool numbered) {
  if (!queue_.lock_progress_alone(*op, numbered)) {
    queue_.submit(op, numbered, WaitHint::next);
  } else if (!progress_->run_alone(op)) {
    const FlightRecorder::Blocked blocked;
    progress_->run(op.get(), Clock::now() + kRepeatWait);
  }
}

void Engine::help(const Operation& op, Time deadline) {
  if (queue_.lock_progress_for(op, deadline)) progress_->run(&op, deadline);
}

void Engine::abort(const std::string& reason) {
  const auto guard = reactor_.lock();
  if (group_) group_->failures().abort(reason);
}

void Engine::close(const std::string& own_reason, const AbortNotice& leave_notice) {
  const std::lock_guard closing(close_mutex_);
  if (!progress_) return;
  // Whoever makes progress next meets this notice and fails the queue. Nobody does after that.
  group_->failures().stop(own_reason);
  queue_.keep_progress_thread();
  queue_.request_progress();
  if (progress_thread_.joinable()) progress_thread_.join();
  serve();  // There may have been no thread.
  queue_.drop_error_callback();
  const auto guard = reactor_.lock();
  group_->failures().leave(leave_notice);
  progress_.reset();
  group_.reset();
}

}  // namespace hvd
