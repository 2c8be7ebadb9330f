// One job on one host: the way to its launcher, and all else that outlasts an attempt.
#pragma once

#include <optional>

#include "agent/attempt.h"
#include "agent/batch_log.h"
#include "agent/burn_in_ranks.h"
#include "agent/snapshot_link.h"
#include "agent/sync/receiver.h"

namespace hvd {

class Session {
 public:
  // Slurm's signals for a job may reach its tasks alone: not the launcher, and not the workers.
  enum class Role { plain, slurm_task };

  Session(EventLoop& loop, Fd socket, Role role);

  // Returns whether the launcher and all the workers are gone.
  [[nodiscard]] bool finished() const {
    return launcher_lost_ && attempt_->is_done() && !(sync_ && sync_->is_writing());
  }
  // Reports that the agent was told to stop. The launcher decides what that means for the job.
  void report_signal(int signal);
  // Passes on a SIGUSR1 or SIGUSR2 that the agent has received.
  void relay_signal(int signal);
  void report_failure(const std::string& text);
  // Writes the snapshots that would end with the agent.
  void flush_snapshots(const Callback& done) {
    snapshots_.store().flush([done](const auto&) { done(); });
  }

 private:
  void begin_attempt();
  void handle_command(const pb::Command& command);
  void prepare(const pb::Prepare& request);
  // `found` has the problems of --sync.
  void check_host(const pb::Prepared& found);
  void burn_in(const pb::BurnInCommand& command);
  void report_versions();
  void add_startup_code(Environment& environment);
  void report(pb::Event event);
  void report_snapshots(pb::Event event);
  void send_output(pb::Output output);
  pb::Event on_taken_over();
  void act_without_launcher();
  void on_launcher_lost();

  EventLoop& loop_;
  Role role_;
  LauncherChannel launcher_;
  Subreapers subreapers_;
  ForkServers fork_servers_;
  OomWatch oom_watch_;
  pb::Prepare request_;  // These two are those of the latest attempt.
  Preparation prepared_;
  ProcessSpec plain_process_;  // That of `prepared_`, without what only a worker may get.
  std::optional<BurnInRanks> burn_in_;
  std::optional<SyncReceiver> sync_;
  Fd startup_archive_;
  SnapshotLink snapshots_;
  std::optional<Attempt> attempt_;  // There is always one.
  pb::BatchLogPosition batch_log_position_;
  std::optional<BatchLog> batch_log_;  // The batch log takes over when the launcher is gone.
  bool was_signalled_ = false;         // These two concern the agent itself.
  bool was_told_to_stop_ = false;
  bool launcher_lost_ = false;
};

}  // namespace hvd
