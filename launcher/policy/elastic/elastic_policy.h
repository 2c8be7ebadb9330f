// The policy of a job that changes its size, and outlives failures.
//
// Events only take note. Decisions are made in decide(), so that a thousand workers that join
// together cost one pass over them all.
//
// The workers of a generation are its members, and any other worker is a newcomer. A generation
// ends when a member fails or joins again, which begins a reset. The next generation forms once
// every member has joined again or is gone, because only then is it known who has the newest
// commit.
#pragma once

#include <set>

#include "launcher/policy/elastic/host_table.h"
#include "launcher/policy/elastic/slot_wait.h"
#include "launcher/policy/policy.h"

namespace hvd {

class ElasticPolicy final : public Policy {
 public:
  // Once a newcomer has joined, the job waits this long for others, so that they cost one reset.
  static constexpr Seconds kMoreWorkersWait{5};
  // After a stall shutdown, the ranks that were waiting have this long to show that they do not
  // hang.
  static constexpr Seconds kStallResponseTimeout{3};
  // The job fails when this many generations in a row have failed without a commit.
  static constexpr int kMaxResetsWithoutProgress = 5;

  struct Options {
    int np = 1;
    int min_np = 1;
    int max_np = kMaxRanks;
    std::optional<int> reset_limit;
    Seconds timeout{600};         // For slots and their workers.
    Seconds rejoin_timeout{600};  // For a member that others wait for.
    Seconds grace_period{30};
    HostTable::Options hosts;
  };

  ElasticPolicy(const Options& options, PolicyEffects& effects, Seconds now);

  void hosts_listed(const std::vector<Host>& hosts) override { hosts_.list(hosts); }
  void host_ready(int host, int slots, int max_slots) override;
  void host_released(int host, Seconds now) override { hosts_.disconnected(host, {}, now); }
  void host_is_slow(const std::string& name) override { hosts_.avoid(name); }
  [[nodiscard]] bool can_spare(int host) const override {
    return hosts_.slots_without(host) >= options_.min_np;
  }
  void host_draining(int host, Seconds now) override { hosts_.drain(host, now); }
  void agent_signalled(int host, int signal, Seconds now) override;
  void host_lost(int host, const HostError& error, Seconds now) override;
  void joined(int id, uint64_t connection, frames::CommitState commit_state, Seconds now) override;
  void lost_peer(int id, uint64_t connection, int rank) override;
  void stuck(int id, const std::string& why, Seconds now) override;
  void exited(int id, ExitStatus status, bool after_oom_kill, Seconds now) override;
  void returning(int id, uint64_t connection) override;
  void stall_shutdown(int id, uint64_t connection, Seconds now) override;
  void fatal(int id, const std::string& reason, Seconds now) override;
  [[nodiscard]] int max_local_workers(int host) const override;

  [[nodiscard]] const HostTable& hosts() const { return hosts_; }

 private:
  using Workers = std::vector<WorkerState*>;

  // The workers that the next generation wants and those that it does not, each oldest first.
  struct Selection {
    Workers staying;
    Workers leaving;
  };

  // What is known of the end of the latest generation.
  struct Reset {
    std::optional<Seconds> began;
    std::vector<std::string> causes;
    std::set<std::string> known_causes;
    int announced = 0;  // The changes that the members have had a frames::Notice of.
    Seconds stall_deadline = kNever;
    Seconds too_few_since = kNever;   // When the job fell short of workers.
    std::set<BrokenLink> lost_peers;  // Those that no report of a failed network explains.
    std::set<int> cut_off;            // The hosts that are dropped for their broken links.
    bool aborted = false;
    bool host_fault = false;  // A host is to blame, and it is gone.
    bool assessed = false;    // may_recover() has counted this reset.
    bool explained = false;   // The user has been told what the job waits for.
  };

  // What is known of living ranks that have lost each other since the last commit.
  struct Outage {
    Seconds since = kNever;
    std::set<BrokenLink> links;
    std::set<int> dropped;
    bool retried = false;  // The latest generation has the same hosts as the one before.
  };

  // elastic_policy.cpp: events, failures and the end of the job.
  [[nodiscard]] bool is_ending() const override { return stop_cause_ || finished_; }
  [[nodiscard]] Outcome explain_end() const override;
  void begin_stopping(Outcome cause) override;
  void note_failure(WorkerState& worker, Outcome failure, Seconds now);
  void evict(WorkerState& worker, const std::string& why, Seconds now);
  void blacklist_if_spare(int host, Seconds now);
  void add_cause(const std::string& cause);
  void abort_generation(const std::string& reason);
  void dismiss(WorkerState& worker, const std::string& reason, Seconds now);
  void finish(WorkerState& first, Seconds now);
  void fail_job(Outcome failure, Seconds now);

  // adoption.cpp.
  void adopt_workers(const Adoption& found, Seconds now) override;

  // scaling.cpp: which workers start or leave, and when the next generation forms.
  void decide(Alarm& alarm) override;
  void begin(Alarm& alarm);
  void rescale(Alarm& alarm);
  void evict_unresponsive(Alarm& alarm);
  void announce(const Selection& selection, Alarm& alarm);
  void regroup(const Selection& selection, Alarm& alarm);
  // `held_host` cannot leave and return, because it has to hand the state over first.
  void await_workers(int present, Alarm& alarm, int held_host = -1);
  void form(const Workers& chosen, Seconds now);
  void spawn_more(const Workers& staying, Alarm& alarm);
  Workers fill_free_slots(int limit, Alarm& alarm);
  Selection select();
  void fail_for_slots(const std::string& need, Seconds now);
  void fail_with_root_cause(const std::string& consequence, Seconds now);
  [[nodiscard]] Generation make_generation(const Workers& workers) const;
  [[nodiscard]] std::string causes() const;

  // recovery.cpp: what is to blame for a reset, and whether the job goes on.
  bool may_recover(const Workers& survivors, Seconds now);
  void find_faulty_hosts(const Workers& survivors, Seconds now);
  void drop(const Partition& partition, Seconds now);

  Options options_;
  HostTable hosts_;
  SlotWait slot_wait_;
  Seconds first_formed_ = kNever;
  bool started_ = false;
  bool reached_init_ = false;  // Some worker has come as far as init().
  Reset reset_;
  int resets_without_progress_ = 0;
  Outage outage_;
  std::set<int> once_cut_off_;
  std::set<int> going_down_;             // The hosts whose present agents have been told to stop.
  std::optional<std::string> finished_;  // Says which member has exited with status 0.
};

inline uint64_t commit_of(const WorkerState* worker) {
  return worker->commit_state.commit;
}

}  // namespace hvd
