#include "runtime/engine/engine.h"

#include "runtime/base/thread.h"
#include "runtime/engine/progress_engine.h"

namespace hvd {

Engine::Engine(std::unique_ptr<Team> team, Reactor& reactor, EngineHost& host,
               std::string row_suffix)
    : reactor_(reactor),
      team_(std::move(team)),
      tracer_(host.recorder(), team_->serial(), host.timeline(), std::move(row_suffix)),
      desk_(tracer_, [this] { team_->wake_driver(); }),
      driver_(std::make_unique<Driver>(*team_, desk_, host, tracer_)) {
  const bool is_global = team_->serial() == 0;
  team_->listen({[this] { desk_.nudge(); },
                 [this, &host, is_global](const Ending& ending) {
                   if (!is_global) return;
                   if (ending.orderly) driver_->hear_departure(ending.reason);
                   host.job_is_ending(ending);
                 },
                 [this](Time since) { return driver_->watch_transfer(since); }});
  progress_thread_ = start_thread("hvd-progress", [this] {
    while (desk_.take_role_when_needed()) driver_->drive(nullptr, kNever);
  });
}

Engine::~Engine() {
  close("the runtime could not start", {.reason = "a rank could not start"});
}

void Engine::run(const OperationPtr& op, bool numbered) {
  if (desk_.submit(op, numbered, Desk::Wait::now)) return driver_->drive(op.get(), kNever);
  help(*op, kNever);
}

void Engine::help(const Operation& op, Time deadline) {
  if (desk_.take_role_for(op, deadline)) driver_->drive(&op, deadline);
}

void Engine::abort(const std::string& reason) {
  const auto guard = reactor_.lock();
  if (team_) team_->abort(reason);
}

void Engine::close(const std::string& own_reason, const Ending& farewell) {
  const std::lock_guard closing(close_mutex_);
  if (!progress_thread_.joinable()) return;
  // Whoever drives next meets this ending and fails the desk, after which nobody drives again.
  team_->stop(own_reason);
  desk_.nudge();
  progress_thread_.join();
  desk_.forget_harm();
  const auto guard = reactor_.lock();
  team_->leave(farewell);
  driver_.reset();
  team_.reset();
}

}  // namespace hvd
