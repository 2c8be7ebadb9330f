// Runs the attempts of a job: it decides whether another follows, when, and on which hosts.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/history/job_recorder.h"
#include "launcher/job/launcher_state.h"
#include "launcher/policy/restarts.h"

namespace hvd {

class JobMonitor;
class NodeServer;

struct AttemptResult {
  Outcome outcome;
  bool has_run = false;             // Otherwise it has failed before its workers started.
  bool was_told_to_stop = false;    // By the user.
  std::vector<int> unusable_hosts;  // Those that have kept it from starting.
};

class RestartLoop {
 public:
  // `expected_slots` is that of JobContext.
  using RunAttempt = std::function<AttemptResult(int expected_slots)>;

  // The loop changes the hosts and the counts in `state`.
  RestartLoop(EventLoop& loop, LauncherState& state, JobRecorder& recorder, JobMonitor& monitor,
              NodeServer* nodes, RunAttempt run_attempt)
      : loop_(loop),
        state_(state),
        spec_(state.spec),
        recorder_(recorder),
        monitor_(monitor),
        nodes_(nodes),
        run_attempt_(std::move(run_attempt)) {}

  Outcome run();

 private:
  AttemptResult run_when_hosts_are_back();
  void replace_cut_off_hosts(const Outcome& outcome);
  [[nodiscard]] bool is_meant_to_stop(const AttemptResult& attempt) const;
  bool is_resize(const Outcome& outcome);
  void pause(std::chrono::duration<double> time);

  EventLoop& loop_;
  LauncherState& state_;
  JobSpec& spec_;
  JobRecorder& recorder_;
  JobMonitor& monitor_;
  NodeServer* nodes_;
  RunAttempt run_attempt_;
  CutOffHosts cut_off_;
  int expected_slots_ = 0;
  std::vector<std::string> hosts_at_loss_;  // By rank, if the last attempt has lost a host.
};

}  // namespace hvd
