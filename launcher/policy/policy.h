// What to do about the events of one attempt at a job. A policy is a pure state machine: it is
// handed events and the time, and acts only through PolicyEffects.
//
// This class has what all jobs share: the exchanges within a generation, stopping, and finding the
// root cause. StaticPolicy and ElasticPolicy decide which workers run, when a generation forms, and
// what a failure means.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/process.h"
#include "launcher/policy/adoption.h"
#include "launcher/policy/host_error.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/worker_table.h"

namespace hvd {

class Policy {
 public:
  // Between Abort and SIGTERM, for workers to raise their own errors and finish writing them.
  static constexpr Seconds kAbortDelay{1};
  // How long the job waits for something before it tells the user why.
  static constexpr Seconds kExplainDelay{2};
  // How long after a rank has reported a failed network the other hosts have to notice it too.
  static constexpr Seconds kWitnessTimeout{10};

  virtual ~Policy() = default;

  // Carries on from another launcher, instead of starting workers. Call it first. The events that
  // each worker has had since its latest assignment follow, other than its contributions.
  void adopt(const Adoption& found, Seconds now);

  // Events of hosts. A policy that never adds or releases a host can ignore the first five.
  virtual void hosts_listed(const std::vector<Host>& /*hosts*/) {}
  // `slots` serves if the list gives no count. `max_slots` limits one that it gives, now or later.
  virtual void host_ready(int /*host*/, int /*slots*/, int /*max_slots*/) {}
  virtual void host_released(int /*host*/, Seconds /*now*/) {}
  // Whether the hosts that are ready have enough slots without this one.
  [[nodiscard]] virtual bool can_spare(int /*host*/) const { return false; }
  // The job is to do without this host for as long as it can.
  virtual void host_is_slow(const std::string& /*name*/) {}
  // The host's standing agent will stop once its jobs have left.
  virtual void host_draining(int /*host*/, Seconds /*now*/) {}
  virtual void agent_signalled(int host, int signal, Seconds now) = 0;
  virtual void host_lost(int host, const HostError& error, Seconds now) = 0;

  // Events of workers: proto/frames.h. One on any but the worker's latest connection is stale.
  virtual void joined(int id, uint64_t connection, frames::CommitState commit_state,
                      Seconds now) = 0;
  void contributed(int id, uint64_t connection, std::string data, Seconds now);
  virtual void lost_peer(int id, uint64_t connection, int rank) = 0;
  // This may come just before lost_peer(), if that rank is only out of reach.
  void network_failed(int id, uint64_t connection, int peer, const std::string& report,
                      Seconds now);
  void withdrew(int id, uint64_t connection);
  // The worker says that it can neither go on nor exit.
  virtual void stuck(int id, const std::string& why, Seconds now) = 0;
  // The worker's main thread waits in a call that needs these of `size` ranks, or with none all.
  void blocked(int id, const std::vector<int>& ranks, int size, Seconds now);
  // This may come just before exited(). With `lost_peer`, the error says that some other rank was
  // gone.
  void raised(int id, const std::string& error, bool lost_peer);
  // This too may come just before exited(). Signals wait for a link that is interrupted, and an
  // agent may act by itself meanwhile, so only the agent knows whether the worker has had one.
  void set_signalled(int id, bool signalled);
  // So may this. The worker has ended in good order, so it may have done its part in a call that
  // others are still in.
  void wound_up(int id) { wound_up_.insert(id); }
  virtual void exited(int id, ExitStatus status, bool after_oom_kill, Seconds now) = 0;
  // These three matter only to a job that survives its workers' errors.
  virtual void returning(int /*id*/, uint64_t /*connection*/) {}
  virtual void stall_shutdown(int /*id*/, uint64_t /*connection*/, Seconds /*now*/) {}
  virtual void fatal(int /*id*/, const std::string& /*reason*/, Seconds /*now*/) {}

  // Stops the job. SIGINT after an earlier interrupt cuts the grace period short.
  void interrupt(int signal, const std::string& report, Seconds now);
  // Ends the attempt as SIGTERM would, unless it is ending already. Another attempt may follow.
  virtual void end_attempt(Outcome cause, Seconds now);
  // Cuts the grace period short.
  void kill(Seconds now);
  // Passes a signal to the workers, and changes nothing.
  void forward(int signal);

  // Makes the decisions. Call it at first, after any events, and at the time that it returns.
  Seconds tick(Seconds now);

  [[nodiscard]] bool over() const { return is_ending() && workers_.all().empty(); }
  [[nodiscard]] Outcome outcome() const;
  [[nodiscard]] const Generation& generation() const { return generation_; }
  [[nodiscard]] const std::map<int, WorkerState>& workers() const { return workers_.all(); }
  // The number of workers among which the host's cores are divided.
  [[nodiscard]] virtual int max_local_workers(int host) const = 0;

 protected:
  using Stage = WorkerState::Stage;

  struct Departure {
    int rank = 0;
    std::string reason;
  };

  // The state of the latest generation. The maps are by rank.
  struct RendezvousState {
    std::map<int, std::string> contributions;  // To the exchange under way.
    std::optional<Departure> first_to_leave;   // Once this is set, no exchange can complete.
    std::map<int, int> blames;  // The first peer whose loss has made the rank's operations fail.
    std::set<int> lost_unknown_peer;  // torch.distributed does not say which.
    std::string network_failure;      // The first that a rank has reported.
    Seconds network_failed_at = kNever;
    std::set<BrokenLink> broken_links;  // From all such reports.
  };

  Policy(Seconds grace_period, PolicyEffects& effects)
      : grace_period_(grace_period), effects_(effects) {}

  virtual void decide(Alarm& alarm) = 0;
  // Whether no more workers will start.
  [[nodiscard]] virtual bool is_ending() const = 0;
  [[nodiscard]] virtual Outcome explain_end() const = 0;

  virtual void begin_stopping(Outcome cause);
  // Each worker that still counts gets `signal` at `when`, and SIGKILL after the grace period.
  void stop_workers(int signal, Seconds when);
  void send(const WorkerState& worker, const frames::Frame& frame);
  // The last of `failures_` on the chain of blame that starts at the first one, or null.
  [[nodiscard]] const Outcome* root_failure() const;
  static Outcome exit_outcome(const WorkerState& worker, ExitStatus status, bool after_oom_kill);
  static Outcome lost_outcome(const WorkerState& worker, const HostError& error);

  // adoption.cpp.
  virtual void adopt_workers(const Adoption& found, Seconds now) = 0;
  WorkerState& add_adopted(const Adoption& found, const Adoption::Worker& adopted, Seconds now);
  // Answers the ranks of `generation_` that the last launcher has left waiting.
  void resume_exchanges(const std::vector<Adoption::Worker>& by_rank, Seconds now);

  // rendezvous.cpp.
  // Returns the worker, unless it no longer counts or the connection is stale.
  WorkerState* current_sender(int id, uint64_t connection);
  // Begins `generation_`, all of whose workers have joined.
  void assign_ranks();
  // The worker's connection has ended. `how` completes "rank 1 on host1 ...".
  void leave(WorkerState& worker, const std::string& how);
  void refuse(WorkerState& worker, const Departure& cause);
  void refuse_all(Stage stage, const Departure& cause);
  void blame(int rank, int peer);
  // Whether to hold an Abort back, because it would keep hosts from saying whom they have lost.
  bool awaits_witnesses(Alarm& alarm) const;
  // `rank`, the rank that it blames, the one that this one blames, and so on, each at most once.
  [[nodiscard]] std::vector<int> blame_chain(int rank) const;

  Seconds grace_period_;
  PolicyEffects& effects_;
  WorkerTable workers_;
  Generation generation_;
  RendezvousState rendezvous_;
  std::vector<Outcome> failures_;      // In this generation, in the order of their arrival.
  std::optional<Outcome> stop_cause_;  // Set once the job is stopping.

 private:
  bool interrupted_ = false;
  std::set<int> wound_up_;
};

}  // namespace hvd
