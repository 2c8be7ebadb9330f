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
#include "launcher/policy/elastic/roster.h"
#include "launcher/policy/elastic/workforce.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/rendezvous.h"

namespace hvd::elastic {

struct Generation {
  uint64_t number = 0;  // Zero is the workers that were started first, before they have joined.
  Placement placement;
  std::vector<int> workers;  // By rank.
  uint64_t commit = 0;       // Rank 0's, which is the newest.
  bool synchronise = true;
};

class Membership : Rendezvous::Effects {
 public:
  // Once there are enough slots to start, for hosts that are still being reached.
  static constexpr Time kTimeForMoreHosts{3};
  // Once a newcomer has joined, for others that are starting, so that they cost one reset.
  static constexpr Time kTimeForMoreNewcomers{5};
  // After a stall shutdown, for the ranks that were waiting to show that they are not what hung.
  static constexpr Time kTimeToRespond{3};
  // From the end of a generation until the user is told what the next one waits for.
  static constexpr Time kTimeToExplain{2};
  // Between Abort and SIGTERM, for workers to raise their own errors and finish writing them.
  static constexpr Time kTimeToNotice{1};
  // Generations in a row that may fail without a commit.
  static constexpr int kMaxFruitless = 5;

  struct Rules {
    int np = 1;
    int min_np = 1;
    int max_np = kMaxRanks;
    std::optional<int> reset_limit;
    Time timeout{600};   // For slots and their workers.
    Time patience{600};  // For a member that others wait for.
    Time grace_period{30};
    Roster::Rules hosts;
  };

  struct Effects : Roster::Effects, Workforce::Effects {
    // The workers from `first` on are new. `forecast` has the ranks that they can expect.
    virtual void start(const Generation& forecast, int first) = 0;
    virtual void assign(const Generation& generation) = 0;
    virtual void gather(std::vector<std::string> by_rank) = 0;
    virtual void send(const Worker& worker, const frames::Frame& frame) = 0;
    // One line for the user.
    virtual void tell(const std::string& kind, const std::string& text) = 0;
    void warn(const std::string& text) override = 0;
    virtual void stopping(const std::string& why) = 0;
  };

  Membership(const Rules& rules, Effects& effects, Time now);

  Roster& roster() { return roster_; }
  void host_lost(int host, const Roster::Problem& problem, Time now);

  // What workers say (proto/frames.h). Anything on a connection other than the latest is stale.
  void joined(int id, uint64_t connection, frames::Holding holding, Time now);
  void contributed(int id, uint64_t connection, std::string data, Time now);
  void lost_peer(int id, uint64_t connection, int rank);
  void withdrew(int id, uint64_t connection);
  void returning(int id, uint64_t connection);
  void stall_shutdown(int id, uint64_t connection, Time now);
  void fatal(int id, const std::string& reason, Time now);
  void stuck(int id, const std::string& why, Time now);
  // `explanation` follows the status in messages.
  void exited(int id, ExitStatus status, const std::string& explanation, Time now);

  // The launcher was told to stop. A second SIGINT cuts the grace period short, as kill() does.
  void interrupted(int signal, const std::string& report, Time now);
  void kill(Time now);
  void forward(int signal);

  // Call it after any events, and at the time that it returns.
  Time tick(Time now);

  [[nodiscard]] bool over() const { return is_ending() && workforce_.all().empty(); }
  [[nodiscard]] Outcome outcome() const;
  // The worker whose failure that is.
  [[nodiscard]] std::optional<int> culprit() const;
  [[nodiscard]] const Generation& generation() const { return generation_; }
  [[nodiscard]] const std::map<int, Worker>& workers() const { return workforce_.all(); }

 private:
  using Selection = Workforce::Selection;
  using Stage = Worker::Stage;

  // Stale connections are sorted out here, so the exchanges see only one.
  static constexpr uint64_t kOnlyConnection = 1;

  struct Failure {
    int worker = 0;
    Outcome outcome;
  };

  // What is known of the end of the latest generation.
  struct Transition {
    std::optional<Time> began;
    std::vector<Failure> failures;
    std::vector<std::string> causes;
    std::set<std::string> known_causes;
    int announced = 0;  // The changes of frames::Notice.
    Time stall_deadline = kNever;
    Time short_since = kNever;            // Of workers.
    std::set<std::pair<int, int>> rifts;  // A host, and one that a rank of it has lost.
    std::optional<int> cut_off;           // A host that is dropped for that.
    bool aborted = false;
    bool excused = false;  // A host is to blame, and it is gone.
    bool reviewed = false;
    bool explained = false;
  };

  // What is known of living ranks that have lost each other since the last commit.
  struct Partition {
    Time since = kNever;
    std::map<int, std::set<int>> estranged;  // The hosts that each has had a rift with.
    std::set<int> dropped;
    bool retried = false;  // With the same hosts as in the generation before.
  };

  void assign_all(uint64_t generation) override;
  void gather_all(std::vector<std::string> by_rank) override;
  void refuse(int rank, const std::string& reason) override;

  // membership.cpp: events, failures and the end of the job.
  Worker* speaker(int id, uint64_t connection);
  void note_failure(Worker& worker, Outcome outcome, Time now);
  void evict(Worker& worker, const std::string& why, Time now);
  void do_without(int host, Time now);
  void add_cause(const std::string& cause);
  void abort_generation(const std::string& reason);
  void dismiss(Worker& worker, const std::string& reason, Time now);
  void finish(const Worker& first, Time now);
  void fail(Failure failure, Time now);
  void stop(Failure failure, int signal, Time when);
  [[nodiscard]] const Failure* root_failure() const;
  [[nodiscard]] bool is_ending() const { return verdict_ || finished_; }

  // formation.cpp: the decisions of tick().
  void begin(Alarm& alarm);
  void steer(Alarm& alarm);
  void evict_stragglers(Alarm& alarm);
  void announce(const Selection& selection, Alarm& alarm);
  void regroup(const Selection& selection, Alarm& alarm);
  void await_workers(int present, Alarm& alarm);
  void form(const std::vector<Worker*>& chosen, Time now);
  void hire(const std::vector<Worker*>& staying, Alarm& alarm);
  void fail_for_slots(const std::string& need, Time now);
  void fail_for_failure(const std::string& consequence, Time now);
  [[nodiscard]] Generation line_up(const std::vector<Worker*>& workers) const;
  [[nodiscard]] std::string causes() const;

  // review.cpp.
  bool review(const std::vector<Worker*>& survivors, Time now);
  void blame_a_host(const std::vector<Worker*>& survivors, Time now);

  Rules rules_;
  Effects& effects_;
  Roster roster_;
  Workforce workforce_;
  Time launched_;
  Time enough_slots_since_ = kNever;
  Time first_formed_ = kNever;
  bool started_ = false;
  bool program_works_ = false;  // Some worker has come as far as init().
  Generation generation_;
  std::optional<Rendezvous> exchanges_;  // Within that generation.
  Transition transition_;
  int fruitless_ = 0;
  Partition partition_;
  std::optional<std::string> finished_;  // A member has exited with status 0.
  std::optional<Failure> verdict_;
  bool interrupted_ = false;
};

}  // namespace hvd::elastic
