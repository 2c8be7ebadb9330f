// The life of an elastic job, as a pure state machine that is handed events and the time.
//
// Events only take note. Decisions are made in tick(), so that a thousand workers that join
// together cost one pass over them all.
//
// A generation ends when one of its members fails or joins again. The next forms once every member
// has joined again or is gone, because only then is it known who has the newest commit.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/process.h"
#include "launcher/policy/elastic/host_table.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/rendezvous.h"
#include "launcher/policy/worker_table.h"

namespace hvd {

struct Generation {
  uint64_t number = 0;  // Zero is the workers that were started first, before they have joined.
  Placement placement;
  std::vector<int> workers;  // By rank.
  uint64_t commit = 0;       // Rank 0's, which is the newest.
  bool synchronise = true;
};

class ElasticPolicy : RendezvousState::Effects {
 public:
  // Once there are enough slots to start, for hosts that are still being reached.
  static constexpr Seconds kMoreHostsWait{3};
  // Once a newcomer has joined, for others that are starting, so that they cost one reset.
  static constexpr Seconds kMoreWorkersWait{5};
  // After a stall shutdown, for the ranks that were waiting to show that they are not what hung.
  static constexpr Seconds kStallResponseTimeout{3};
  // From the end of a generation until the user is told what the next one waits for.
  static constexpr Seconds kExplainDelay{2};
  // Between Abort and SIGTERM, for workers to raise their own errors and finish writing them.
  static constexpr Seconds kAbortDelay{1};
  // Generations in a row that may fail without a commit.
  static constexpr int kMaxResetsWithoutProgress = 5;

  struct Options {
    int np = 1;
    int min_np = 1;
    int max_np = kMaxRanks;
    std::optional<int> reset_limit;
    Seconds timeout{600};            // For slots and their workers.
    Seconds straggler_timeout{600};  // For a member that others wait for.
    Seconds grace_period{30};
    HostTable::Options hosts;
  };

  struct Effects : HostTable::Effects, WorkerTable::Effects {
    // The workers from `first` on are new. `forecast` has the ranks that they can expect.
    virtual void start(const Generation& forecast, int first) = 0;
    virtual void assign(const Generation& generation) = 0;
    virtual void gather(std::vector<std::string> by_rank) = 0;
    virtual void send(const WorkerState& worker, const frames::Frame& frame) = 0;
    // One line for the user.
    virtual void tell(const std::string& kind, const std::string& text) = 0;
    void warn(const std::string& text) override = 0;
    virtual void stopping(const std::string& why) = 0;
  };

  ElasticPolicy(const Options& options, Effects& effects, Seconds now);

  HostTable& hosts() { return hosts_; }
  void host_lost(int host, const HostTable::Problem& problem, Seconds now);

  // What workers say (proto/frames.h). Anything on a connection other than the latest is stale.
  void joined(int id, uint64_t connection, frames::Holding holding, Seconds now);
  void contributed(int id, uint64_t connection, std::string data, Seconds now);
  void lost_peer(int id, uint64_t connection, int rank);
  void withdrew(int id, uint64_t connection);
  void returning(int id, uint64_t connection);
  void stall_shutdown(int id, uint64_t connection, Seconds now);
  void fatal(int id, const std::string& reason, Seconds now);
  void stuck(int id, const std::string& why, Seconds now);
  // `explanation` follows the status in messages.
  void exited(int id, ExitStatus status, const std::string& explanation, Seconds now);

  // The launcher was told to stop. A second SIGINT cuts the grace period short, as kill() does.
  void interrupted(int signal, const std::string& report, Seconds now);
  void kill(Seconds now);
  void forward(int signal);

  // RunFunction it after any events, and at the time that it returns.
  Seconds tick(Seconds now);

  [[nodiscard]] bool over() const { return is_ending() && workers_.all().empty(); }
  [[nodiscard]] Outcome outcome() const;
  // The worker whose failure that is.
  [[nodiscard]] std::optional<int> culprit() const;
  [[nodiscard]] const Generation& generation() const { return generation_; }
  [[nodiscard]] const std::map<int, WorkerState>& workers() const { return workers_.all(); }

 private:
  using Selection = WorkerTable::Selection;
  using Stage = WorkerState::Stage;

  // Stale connections are sorted out here, so the exchanges see only one.
  static constexpr uint64_t kOnlyConnection = 1;

  struct Failure {
    int worker = 0;
    Outcome outcome;
  };

  // What is known of the end of the latest generation.
  struct Reset {
    std::optional<Seconds> began;
    std::vector<Failure> failures;
    std::vector<std::string> causes;
    std::set<std::string> known_causes;
    int announced = 0;  // The changes of frames::Notice.
    Seconds stall_deadline = kNever;
    Seconds short_since = kNever;                 // Of workers.
    std::set<std::pair<int, int>> link_failures;  // A host, and one that a rank of it has lost.
    std::optional<int> cut_off;                   // A host that is dropped for that.
    bool aborted = false;
    bool host_fault = false;  // A host is to blame, and it is gone.
    bool assessed = false;
    bool explained = false;
  };

  // What is known of living ranks that have lost each other since the last commit.
  struct Partition {
    Seconds since = kNever;
    std::map<int, std::set<int>> unreachable;  // The hosts that each has had a rift with.
    std::set<int> dropped;
    bool retried = false;  // With the same hosts as in the generation before.
  };

  void assign_all(uint64_t generation) override;
  void gather_all(std::vector<std::string> by_rank) override;
  void refuse(int rank, const std::string& reason) override;

  // membership.cpp: events, failures and the end of the job.
  WorkerState* current_sender(int id, uint64_t connection);
  void note_failure(WorkerState& worker, Outcome outcome, Seconds now);
  void evict(WorkerState& worker, const std::string& why, Seconds now);
  void blacklist_if_spare(int host, Seconds now);
  void add_cause(const std::string& cause);
  void abort_generation(const std::string& reason);
  void dismiss(WorkerState& worker, const std::string& reason, Seconds now);
  void finish(const WorkerState& first, Seconds now);
  void fail(Failure failure, Seconds now);
  void stop(Failure failure, int signal, Seconds when);
  [[nodiscard]] const Failure* root_failure() const;
  [[nodiscard]] bool is_ending() const { return result_ || finished_; }

  // formation.cpp: the decisions of tick().
  void begin(Alarm& alarm);
  void rescale(Alarm& alarm);
  void evict_stragglers(Alarm& alarm);
  void announce(const Selection& selection, Alarm& alarm);
  void regroup(const Selection& selection, Alarm& alarm);
  void await_workers(int present, Alarm& alarm);
  void form(const std::vector<WorkerState*>& chosen, Seconds now);
  void hire(const std::vector<WorkerState*>& staying, Alarm& alarm);
  void fail_for_slots(const std::string& need, Seconds now);
  void fail_for_failure(const std::string& consequence, Seconds now);
  [[nodiscard]] Generation make_generation(const std::vector<WorkerState*>& workers) const;
  [[nodiscard]] std::string causes() const;

  // may_recover.cpp.
  bool may_recover(const std::vector<WorkerState*>& survivors, Seconds now);
  void find_faulty_host(const std::vector<WorkerState*>& survivors, Seconds now);

  Options options_;
  Effects& effects_;
  HostTable hosts_;
  WorkerTable workers_;
  Seconds launched_;
  Seconds enough_slots_since_ = kNever;
  Seconds first_formed_ = kNever;
  bool started_ = false;
  bool reached_init_ = false;  // Some worker has come as far as init().
  Generation generation_;
  std::optional<RendezvousState> rendezvous_;  // Within that generation.
  Reset reset_;
  int resets_without_progress_ = 0;
  Partition partition_;
  std::optional<std::string> finished_;  // A member has exited with status 0.
  std::optional<Failure> result_;
  bool interrupted_ = false;
};

}  // namespace hvd
