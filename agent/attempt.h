// One attempt at a job on one host: does what the launcher's commands say with the workers, and
// tells it what happens.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "agent/agent_state_keeper.h"
#include "agent/breakpoint_server.h"
#include "agent/fork_server.h"
#include "agent/launcher_channel.h"
#include "agent/oom_watch.h"
#include "agent/preparation.h"
#include "agent/probe.h"
#include "agent/rendezvous_server.h"
#include "agent/sampling/worker_monitor.h"
#include "agent/table_relay.h"
#include "agent/worker.h"

namespace hvd {

class Attempt {
 public:
  // What outlasts the attempt.
  struct Context {
    EventLoop& loop;
    const LauncherChannel& launcher;
    Subreapers& subreapers;
    ForkServers& fork_servers;
    const OomWatch& oom_watch;
    const pb::Prepare& request;
    const Preparation& prepared;
    std::function<void(pb::Event)> report;  // It passes each event to note().
    std::function<void(pb::Output)> send_output;
  };

  explicit Attempt(Context context);

  void handle_command(const pb::Command& command);
  // The context's `prepared` is this attempt's from now on.
  void on_prepared();
  void note(const pb::Event& event);
  void relay_signal(int signal);
  void resume_output();

  // Returns what a launcher that takes the job over has to know.
  pb::AgentState hand_over();
  // Does only what any launcher would. The events that call for it wait for the report.
  void act_without_launcher();
  // Ends the workers, because no launcher will come any more.
  void abandon();

  [[nodiscard]] bool has_begun() const { return has_begun_; }
  // Whether all the workers are gone, or beyond help.
  [[nodiscard]] bool is_done() const;
  [[nodiscard]] int first_rank(int worker) const { return keeper_.first_rank(worker); }

 private:
  void probe(const pb::Probe& request);
  int call_request();
  void start(const pb::Start& request);
  void start_worker(const pb::Start& request, const pb::Start::Worker& entry,
                    std::chrono::duration<double> spawn_timeout);
  void open_relay();
  void signal(int worker, int number);
  void report_exit(pb::Exited exited);
  void finish();
  void end_output_when_done();
  void clean_up_exited_orphans();
  void clean_up_workers();

  Context context_;
  const pb::Prepare& request_;
  AgentStateKeeper keeper_;
  RendezvousServer rendezvous_;
  TableRelay relay_;
  WorkerMonitor monitor_;
  std::string debugging_name_;  // The start of the names of the sockets in proto/debugging.h.
  BreakpointServer breakpoints_;
  std::optional<ProbeListener> probe_listener_;
  Fd call_request_;
  std::map<int, std::unique_ptr<Worker>> workers_;
  Timer deadline_;
  Timer grace_timer_;
  CallbackScope scope_;
  std::optional<std::string> failure_;  // The first of a worker here, if that ends the others.
  std::vector<int> stuck_;              // The workers that can neither go on nor exit.
  bool has_begun_ = false;
  bool has_fed_input_ = false;
  bool is_stopping_workers_ = false;  // The agent does so without the launcher.
  bool finishing_ = false;
  bool kill_timed_out_ = false;  // Processes that survive SIGKILL are left to their subreapers.
};

}  // namespace hvd
