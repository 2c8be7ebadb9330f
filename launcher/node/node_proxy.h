// Serves attempts at a job, on a node that is not the launcher's. To the launcher the proxy is an
// agent, and to the node's agent it is a launcher. It prepares that agent from the node's own
// command line, passes on what command_filter.h allows, and shows the workers' output here as well.
#pragma once

#include <csignal>
#include <map>
#include <set>

#include "launcher/hosts/host_pool.h"
#include "launcher/job/breakpoints.h"
#include "launcher/job/worker_output.h"

namespace hvd {

class NodeProxy final : HostPool::Listener {
 public:
  // `on_signal` gets a signal that has told the node's agent to stop.
  NodeProxy(EventLoop& loop, const JobSpec& spec, WorkerOutput& output, Fd launcher,
            std::function<void(int)> on_signal);

  // Runs the loop until the workers are gone, and the launcher has hung up or is lost.
  void run();
  // Goes on without the launcher: the workers get SIGTERM, and SIGKILL after the grace period.
  void abandon();
  // Makes this attempt the last, so that the launcher hangs up and keeps no agent for a restart.
  void retire();
  void kill() { signal_all(SIGKILL); }
  [[nodiscard]] bool has_started() const { return !streams_.empty(); }
  [[nodiscard]] bool has_workers() const { return !running_.empty(); }
  // Why the node itself has had to give up, or nothing.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  void on_event(int host, const pb::Event& event) override;
  void on_output(int host, const pb::Output& output) override;
  void on_sent(int /*host*/) override {}
  void on_lost(int host, const HostError& error) override;

  void on_command(const pb::Command& command);
  void prepare(const pb::Prepare& request);
  void note_start(const pb::Start& start);
  void read_output();
  void signal_all(int signal);
  void flush_snapshots();
  void finish();

  EventLoop& loop_;
  const JobSpec& spec_;
  WorkerOutput& output_;
  std::function<void(int)> on_signal_;
  HostPool pool_;
  LauncherLink link_;
  // A debugger runs any code, so it takes this node's input and never the launcher's.
  Breakpoints breakpoints_;
  std::map<int, WorkerStream> streams_;  // By worker.
  std::set<int> running_;
  std::set<int> terminated_;  // These have had SIGTERM.
  std::string failure_;
  bool wants_output_ = false;
  bool is_abandoned_ = false;
  bool is_retired_ = false;
  bool has_agent_ = false;
  Timer deadline_;
  CallbackScope scope_;
};

}  // namespace hvd
