// One attempt at a job, static or elastic. The supervisor hands the agents' events to the job's
// policy (policy/policy.h), and carries out what the policy decides.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/hosts/requirement_check.h"
#include "launcher/job/breakpoints.h"
#include "launcher/job/burn_in_gate.h"
#include "launcher/job/discovery.h"
#include "launcher/job/frame_sender.h"
#include "launcher/job/job_clock.h"
#include "launcher/job/takeover.h"
#include "launcher/job/worker_group.h"
#include "launcher/monitor/status_collector.h"
#include "launcher/monitor/stragglers.h"
#include "launcher/monitor/trace_relay.h"
#include "launcher/policy/policy.h"

namespace hvd {

class Supervisor final : HostPool::Listener, PolicyEffects {
 public:
  explicit Supervisor(JobContext context);
  ~Supervisor() override;

  // Chooses the policy. For a static job it first runs the loop until all hosts are ready, and
  // throws if one cannot be. The other members may be used only afterwards.
  void prepare();
  // These two replace prepare() for a job that is taken over. The first runs the loop until each
  // agent has answered or has failed. `on_adopted` runs before the workers' past events are
  // handled.
  AgentStates reach(const std::vector<AgentAddress>& agents);
  void adopt(const std::vector<AgentAddress>& agents, const AgentStates& agent_states,
             const Adoption& found, const std::function<void(const Placement&)>& on_adopted);
  // Runs the loop until the workers have ended and their last output has come.
  Outcome run();

  // These are those of the Policy.
  void interrupt(int signal, const std::string& report);
  void end_attempt(Outcome cause);
  void kill();
  void forward(int signal) { policy_->forward(signal); }
  [[nodiscard]] bool over() const { return policy_->over(); }

  // A user who has asked the job to stop should not have to wait for a reader that has stalled.
  void stop_waiting_soon(Seconds longer = {});
  void request_status(StatusCollector::StatusCallback callback);
  // No `ranks` means all. It throws if the job has no such rank.
  void request_stacks(std::vector<int> ranks, bool as_json, StatusCollector::TextCallback callback);
  // These two take the requests of control_socket.h. The second throws what is to be refused.
  std::string answer_prompt(const std::string& question);
  void request_trace(const std::string& question, TraceRelay::Answer answer);
  HostPool& pool() { return pool_; }
  // The agents that another launcher would have to reach.
  [[nodiscard]] std::vector<AgentAddress> agents() const;
  [[nodiscard]] bool has_workers_on(int host) const;
  // Whether the attempt has ended because its script turned out to use torch.distributed.
  [[nodiscard]] bool needs_restarts() const { return needs_restarts_; }

 private:
  void on_event(int host, const pb::Event& event) override;
  void on_output(int host, const pb::Output& output) override;
  void on_sent(int host) override { workers_.on_sent(host); }
  void on_lost(int host, const HostError& error) override;

  void add_host(int host, const Host& address) override;
  void release_host(int host) override;
  void spawn(const Generation& forecast, int first) override;
  void signal(int worker, int signal) override { workers_.signal(worker, signal); }
  void assign(const Generation& generation) override;
  void gather(const Generation& generation, std::vector<std::string> by_rank) override;
  void send(int worker, uint64_t connection, const frames::Frame& frame) override;
  void abort_all(const std::string& reason) override;
  void notify(const std::string& kind, const std::string& text) override;
  void warn(const std::string& text) override;
  void stopping(const Outcome& cause) override;

  void prepare_static();
  void make_elastic_policy();
  void list_hosts(bool has_run);
  void on_prepared(int host);
  void on_verdict(int host, const std::optional<HostError>& error);
  [[nodiscard]] std::set<int> busy_hosts() const;
  void report_ready(int host);
  void on_rendezvous(const pb::Rendezvous& step);
  void on_stall(bool is_fatal);
  void on_slow_exit(int worker);
  void on_samples(int host, const pb::SampleReply& answer);
  void send_ending();
  void close_host(int host, bool lost);
  void set_ranks(const Generation& generation);
  [[nodiscard]] bool keeps_agents() const { return spec_.may_start_more_workers() && has_failed_; }
  [[nodiscard]] Seconds now() const { return clock_.now(); }
  void tick();
  void tick_at(Seconds when);
  void tick_soon();
  [[nodiscard]] std::string evidence(const Outcome& outcome) const;
  // Empty `ranks` become all. It throws if the job has no such rank.
  [[nodiscard]] std::vector<int> workers_of(std::vector<int>& ranks) const;

  // supervisor_debugging.cpp.
  Breakpoints make_breakpoints();
  void send_hold(int host);
  [[nodiscard]] bool should_pause_clock() const;

  // supervisor_monitoring.cpp.
  void watch(const Generation& generation);
  void tell_monitor(const pb::Event& event);
  void note_reset(const std::string& text);
  void drop_slow_host(const Stragglers& stragglers);

  JobContext context_;
  const JobSpec& spec_;
  JobSpec without_hosts_;  // Each host that an elastic job adds gets a copy.
  RequirementCheck requirements_;
  pb::Prepare extras_;  // What the job needs from every agent for the checks and routes here.
  HostPool pool_;
  RouteFinder routes_;
  BurnInGate burn_in_;
  WorkerGroup workers_;
  FrameSender sender_;
  Breakpoints breakpoints_;
  TraceRelay traces_;
  std::unique_ptr<Policy> policy_;
  std::optional<Discovery> discovery_;
  std::optional<StatusCollector> collector_;  // Of the latest ranks, once workers have started.
  std::string secret_;
  // By host, in a job whose ranks never change. A host that is lost stays, for its ranks.
  std::map<int, AgentAddress> placed_agents_;
  std::optional<pb::Ending> ending_;
  bool is_interrupted_ = false;
  JobClock clock_;
  CallbackScope scope_;
  Timer tick_timer_;
  Seconds paused_until_{};  // No tick comes before this.
  bool ticking_soon_ = false;
  Timer output_timeout_;
  bool output_timed_out_ = false;
  bool has_failed_ = false;  // The attempt is over, and another may follow.
  bool needs_restarts_ = false;
  bool is_reset_by_failure_ = false;
};

}  // namespace hvd
