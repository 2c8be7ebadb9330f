#include "launcher/policy/static_policy.h"

#include <csignal>
#include <set>
#include <utility>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

std::string oom_explanation(ExitStatus status) {
  // A wrapping shell passes the signal on as its status. A data loader's death gives any other.
  return status.number() == 128 + SIGKILL
             ? ": memory ran out, and the kernel's out-of-memory killer ended it"
             : ", just after the kernel's out-of-memory killer ended a process there";
}

StaticPolicy::StaticPolicy(const Placement& placement, Seconds grace_period, Effects& effects)
    : placement_(placement),
      grace_period_(grace_period),
      effects_(effects),
      rendezvous_(placement, effects),
      ranks_(placement.size()),
      running_(placement.size()) {}

void StaticPolicy::exited(int rank, ExitStatus status, Seconds now) {
  if (!ranks_[rank].running) return;
  stop_running(rank);
  ranks_[rank].status = status;
  rendezvous_.exited(rank, status.text());
  if (status.number() == 0 || stopping()) return;
  first_failed_ = rank;
  begin_failure(outcome().report, now);
}

void StaticPolicy::stuck(int rank, const std::string& why) {
  if (!ranks_[rank].running) return;
  ranks_[rank].stuck = why;
  effects_.signal(rank, SIGKILL);
}

void StaticPolicy::host_lost(int host, const std::string& why, Seconds now) {
  const std::string report = cat("lost the host ", placement_.host_names[host], ": ", why);
  std::optional<int> first;
  for (const int rank : placement_.ranks_on[host]) {
    if (!ranks_[rank].running) continue;
    stop_running(rank);
    ranks_[rank].lost = report;
    rendezvous_.exited(rank, "was lost with its host");
    if (!first) first = rank;
  }
  // A host whose ranks have all finished takes nothing with it.
  if (!first || stopping()) return;
  fixed_outcome_ = {.status = kLauncherStatus, .report = report, .rank = first, .host_lost = true};
  begin_failure(report, now);
}

void StaticPolicy::interrupted(int signal, const std::string& report, Seconds now) {
  const bool again = std::exchange(interrupted_, true);
  if (stopping() && signal == SIGINT && (again || !fixed_outcome_)) return take(Step::kill, now);
  if (stopping()) return;
  fixed_outcome_ = {.status = 128 + signal, .report = report};
  // No Abort: ranks may need each other to save a checkpoint.
  stop(signal == SIGINT ? SIGINT : SIGTERM);
  agenda_.emplace(now + grace_period_, Step::kill);
}

void StaticPolicy::forward(int signal) {
  for (int rank = 0; rank < placement_.size(); ++rank) {
    if (ranks_[rank].running) effects_.signal(rank, signal);
  }
}

std::optional<StaticPolicy::Seconds> StaticPolicy::deadline() const {
  if (agenda_.empty() || over()) return std::nullopt;
  return agenda_.begin()->first;
}

void StaticPolicy::tick(Seconds now) {
  while (deadline() && *deadline() <= now) take(agenda_.extract(agenda_.begin()).mapped(), now);
}

Outcome StaticPolicy::outcome() const {
  Outcome outcome = fixed_outcome_.value_or(Outcome{});
  outcome.interrupted = interrupted_;
  if (!first_failed_) return outcome;
  const int cause = suspect();
  const Rank& rank = ranks_[cause];
  outcome.rank = cause;
  if (!rank.lost.empty()) {
    outcome.status = kLauncherStatus;
    outcome.report = rank.lost;
    outcome.host_lost = true;
  } else if (rank.status && rank.status->number() != 0 && !rank.signalled) {
    outcome.status = rank.status->number();
    outcome.report = cat(placement_.describe(cause), ' ', rank.status->text(), explanation(rank));
  } else {
    const ExitStatus echo = *ranks_[*first_failed_].status;
    outcome.rank = first_failed_;
    outcome.status = echo.number();
    outcome.report = cat(placement_.describe(cause), " left the job early",
                         rank.status && !rank.signalled ? " (it exited with status 0)" : "",
                         ", so ", placement_.describe(*first_failed_), ' ', echo.text());
  }
  return outcome;
}

std::string StaticPolicy::explanation(const Rank& rank) {
  if (!rank.stuck.empty()) return ", because it was stuck: " + rank.stuck;
  return rank.after_oom_kill ? oom_explanation(*rank.status) : "";
}

// The end of the chain of blame that starts at the first failure.
int StaticPolicy::suspect() const {
  int rank = *first_failed_;
  std::set<int> seen{rank};
  for (;;) {
    const auto blamed = rendezvous_.blamed_by(rank);
    if (!blamed || !seen.insert(*blamed).second) return rank;
    rank = *blamed;
  }
}

void StaticPolicy::stop_running(int rank) {
  ranks_[rank].running = false;
  --running_;
}

void StaticPolicy::begin_failure(const std::string& reason, Seconds now) {
  effects_.abort_all(reason);
  agenda_.emplace(now + kAbortDelay, Step::terminate_bystanders);
}

void StaticPolicy::take(Step step, Seconds now) {
  switch (step) {
    case Step::terminate_bystanders: {
      const bool waiting = first_failed_ && ranks_[suspect()].running;
      const Seconds extra = waiting ? kSuspectTimeout - kAbortDelay : Seconds::zero();
      stop(SIGTERM, waiting ? std::optional(suspect()) : std::nullopt);
      agenda_.emplace(now + extra, Step::terminate_suspect);
      return;
    }
    case Step::terminate_suspect:
      stop(SIGTERM);
      agenda_.emplace(now + kExplainDelay, Step::explain);
      agenda_.emplace(now + grace_period_, Step::kill);
      return;
    case Step::explain:
      effects_.warn(cat(outcome().report, "; waiting out the grace period for ", running_ranks()));
      return;
    case Step::kill:
      if (!over()) effects_.warn("killing what still runs: " + running_ranks());
      stop(SIGKILL);
      agenda_ = {{now + kKillTimeout, Step::give_up}};
      return;
    case Step::give_up:
      effects_.warn("even SIGKILL has not ended " + running_ranks());
      for (int rank = 0; rank < placement_.size(); ++rank) {
        if (ranks_[rank].running) stop_running(rank);
      }
  }
}

void StaticPolicy::stop(int signal, std::optional<int> except) {
  for (int rank = 0; rank < placement_.size(); ++rank) {
    if (!ranks_[rank].running || rank == except) continue;
    const bool again = std::exchange(ranks_[rank].signalled, true);
    if (!again || signal == SIGKILL) effects_.signal(rank, signal);
  }
}

std::string StaticPolicy::running_ranks() const {
  std::vector<std::string> names;
  for (int rank = 0; rank < placement_.size(); ++rank) {
    if (ranks_[rank].running) names.push_back(placement_.describe(rank));
  }
  return some_of(names);
}

}  // namespace hvd
