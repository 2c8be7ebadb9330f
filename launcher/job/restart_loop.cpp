#include "launcher/job/restart_loop.h"

#include "common/strings.h"
#include "launcher/hosts/node_server.h"
#include "launcher/hosts/waiting.h"
#include "launcher/monitor/job_monitor.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kHostRetryPause{2};

}  // namespace

Outcome RestartLoop::run() {
  RepeatedFailures repeated;
  for (;;) {
    if (nodes_ != nullptr) spec_.hosts = nodes_->gather();
    const Clock::time_point began = Clock::now();
    AttemptResult attempt = run_when_hosts_are_back();
    Outcome& outcome = attempt.outcome;
    if (outcome.status == 0 || is_meant_to_stop(attempt)) return outcome;
    const RepeatedFailures::Verdict verdict = repeated.note(outcome, Clock::now() - began);
    if (!verdict.notice.empty()) recorder_.announce("warning", verdict.notice);
    if (is_resize(outcome)) {
      if (const auto limit = spec_.elastic.reset_limit; limit && ++state_.resizes > *limit) {
        outcome.report += cat(", and the limit of ", counted(*limit, "reset"), " is used up");
        return outcome;
      }
      log_notice("restarting the job at its new size: " + outcome.report);
    } else if (!attempt.has_run || state_.restart_count == spec_.restarts) {
      return outcome;
    } else {
      log_outcome(outcome);
      log_notice(cat("restarting the job: attempt ", ++state_.restart_count + 1, " of ",
                     spec_.restarts + 1));
    }
    monitor_.interrupt(true);
    monitor_.restart(outcome.resize ? "resize" : "failure", outcome.report);
    recorder_.restarting(outcome.report);
    if (spec_.elastic.wanted() && !spec_.resizes_in_place()) spec_.np = spec_.elastic.min_np;
    expected_slots_ = outcome.expected_slots;
    replace_cut_off_hosts(outcome);
    if (!outcome.resize) pause(verdict.pause);
  }
}

// An attempt that cannot start for lack of a host uses up no restart. Jobs that change their size
// have waits of their own.
AttemptResult RestartLoop::run_when_hosts_are_back() {
  const bool waits = state_.restart_count > 0 && nodes_ == nullptr && !spec_.elastic.wanted();
  const auto deadline = Clock::now() + Seconds(spec_.reboot_timeout);
  for (bool is_explained = false;; pause(kHostRetryPause)) {
    AttemptResult attempt = run_attempt_(expected_slots_);
    std::string& report = attempt.outcome.report;
    if (!waits || attempt.unusable_hosts.empty() || attempt.was_told_to_stop) return attempt;
    if (Clock::now() >= deadline) {
      report += cat("; the job has waited ", spec_.reboot_timeout, " s (--reboot-timeout)");
      return attempt;
    }
    const std::vector<std::string> swaps = use_spare_hosts(spec_, attempt.unusable_hosts);
    if (!swaps.empty()) {
      recorder_.announce("waiting", cat(some_of(swaps), ", because ", report));
    } else if (!std::exchange(is_explained, true)) {
      recorder_.announce("waiting", cat("waiting for up to ", spec_.reboot_timeout,
                                        " s for the job's hosts: ", report));
    }
  }
}

void RestartLoop::replace_cut_off_hosts(const Outcome& outcome) {
  if (nodes_ != nullptr || spec_.elastic.wanted()) return;
  const std::vector<std::string> swaps = use_spare_hosts(spec_, cut_off_.to_replace(outcome));
  if (swaps.empty()) return;
  recorder_.announce("warning", some_of(swaps) + ", because the network has failed");
}

// Slurm signals the agents to cancel a job. Anywhere else, their host is going down.
bool RestartLoop::is_meant_to_stop(const AttemptResult& attempt) const {
  const Outcome& outcome = attempt.outcome;
  return attempt.was_told_to_stop ||
         (outcome.interrupted && (!outcome.host_lost || spec_.connect.via == Via::srun));
}

// A job that may change its size goes on without a host, whichever rank has noticed first. But if
// the same hosts come back only for one to be lost again, that is a failure like any other.
bool RestartLoop::is_resize(const Outcome& outcome) {
  const std::vector<std::string> before = std::exchange(hosts_at_loss_, {});
  if (outcome.resize) return true;
  const bool may_resize = nodes_ != nullptr ? spec_.nodes.count.min < spec_.nodes.count.max
                                            : spec_.elastic.wanted() && !spec_.resizes_in_place();
  if (may_resize && nodes_ != nullptr && nodes_->has_lost_node()) return true;
  if (!may_resize || !outcome.host_lost) return false;
  for (const JobRecord::Rank& rank : recorder_.record().ranks) hosts_at_loss_.push_back(rank.host);
  return hosts_at_loss_ != before;
}

void RestartLoop::pause(Seconds time) {
  run_at_most(loop_, time, [] { return false; });
}

}  // namespace hvd
