// Simulated hosts and workers around a real policy, static or elastic. The seed fixes the whole
// history. Agents keep their real state, from which a new policy takes over when the launcher is
// killed. At every decision, the simulator checks the rules that must hold in any history.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "agent/agent_state_keeper.h"
#include "launcher/policy/elastic/elastic_policy.h"

namespace hvd {

// Catch's own assertions would take most of the time.
inline void check_rule(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

class Simulator : PolicyEffects {
 public:
  static constexpr Seconds kStallShutdown{20};

  struct Process {
    enum class Phase { importing, joining, forming, synchronising, training, recovering, ending };

    int host = 0;
    int local_rank = 0;
    Phase phase = Phase::importing;
    bool alive = true;
    bool reported = false;  // The launcher has heard that it is gone.
    bool hung = false;
    bool has_notice = false;
    bool ignores_sigterm = false;
    Seconds first_signal = kNever;
    uint64_t connection = 0;
    uint64_t generation = 0;
    frames::CommitState commit_state;
    int steps = 0;         // As of its last commit.
    uint64_t weights = 0;  // Differs unless the same steps were taken.
  };

  // An elastic job, whose hosts come through offer().
  Simulator(const ElasticPolicy::Options& options, uint64_t seed, int steps);
  // The same, for one attempt of a script that is restarted at each new size.
  struct Restarts {};
  Simulator(Restarts, const ElasticPolicy::Options& options, uint64_t seed, int steps);
  // A static job, with that many ranks on each host.
  Simulator(const std::vector<int>& ranks_on, uint64_t seed, int steps);

  void at(double seconds, std::function<void()> event);
  // Runs until the job is over. Throws std::logic_error if a rule is broken.
  Outcome run();

  // Hosts are called h0, h1 and so on. Zero slots takes one off the list.
  void offer(int host, int slots);
  void drain(int host);
  void find_slow(int host);
  // The host shuts down cleanly. Its workers save, and exit with status 0.
  void preempt(int host);
  void lose(int host);
  void kill(int worker);
  void hang(int worker);
  void interrupt();
  // Messages to and from the host wait that long.
  void interrupt_link(int host, double seconds);
  // Its last messages may or may not arrive. Another takes over within that time.
  void kill_launcher(double seconds);
  void kill_job() { policy_->kill(now_ += Seconds(1e-6)); }
  // Schedules a few of those two faults within the first `seconds`.
  void disturb_launcher(int hosts, double seconds);
  int pick(int count) { return static_cast<int>(random_() % count); }
  int any_worker() { return processes.empty() ? 0 : pick(static_cast<int>(processes.size())); }
  [[nodiscard]] double now() const { return now_.count(); }

  std::vector<Process> processes;  // By worker.
  std::vector<Generation> generations;
  std::vector<std::string> lines;
  std::set<int> unreachable;
  std::set<int> isolated;      // Hosts that reach the launcher, but no other host.
  std::set<int> split_off;     // Hosts that reach the launcher and each other, but not the rest.
  std::set<int> broken;        // Hosts whose workers die before they join.
  int kills_in_commit = 0;     // Percent of commits in which a worker dies.
  int kills_in_recovery = 0;   // The same, of the phases of forming and synchronising.
  int step_that_crashes = -1;  // Its last rank, every time.
  int launcher_kills = 0;      // Percent of the answers to all ranks that the launcher dies in.
  int takeovers = 0;
  int rollbacks = 0;
  int steps_done = 0;  // Committed by all the ranks of some generation.

 private:
  struct Machine {
    int slots = 0;
    int index = -1;  // The policy's number for the host.
    int link = 0;    // Odd while its agent is connected.
    Seconds lost = -kNever;
    Seconds up{};  // When the latest message each way arrives, so that none overtakes it.
    Seconds down{};
    std::optional<AgentStateKeeper> keeper;  // From the first worker until the launcher lets go.
    std::map<int, Seconds> cut_off;  // By dead launcher: what it has sent for later never arrives.
  };

  void add_host(int host, const Host& address) override;
  void release_host(int host) override;
  void spawn(const Generation& forecast, int first) override;
  void signal(int worker, int signal) override;
  void assign(const Generation& generation) override;
  void gather(const Generation& generation, std::vector<std::string> by_rank) override;
  void send(int worker, uint64_t connection, const frames::Frame& frame) override;
  void abort_all(const std::string& reason) override;
  void notify(const std::string& kind, const std::string& text) override;
  void warn(const std::string& text) override;
  void stopping(const Outcome& cause) override;

  [[nodiscard]] int usable_slots(int host) const;
  void check(const Generation& generation);
  void after(double most, std::function<void()> event);
  void make_policy();
  void list_hosts();
  void join(int worker);
  void recover(int worker, std::optional<int> blamed, const std::string& network_failure = "");
  void exit(int worker, ExitStatus status);
  void step(size_t number, Seconds stalled_since);
  void commit(const Generation& generation);

  // simulator_links.cpp: messages between the launcher and its agents, and takeovers.
  void take_over();
  // Returns an event that happens only while the present launcher lives.
  std::function<void()> for_launcher(std::function<void()> event);
  void to_launcher(int host, std::function<void()> event);
  void report(int host, const pb::Event& event);
  void hear(int host, const pb::Event& event);
  void to_agent(int host, std::function<void()> event);
  void to_worker(int worker, uint64_t connection, const frames::Frame& frame,
                 std::function<void(Process&)> event);

  // simulator_network.cpp: partitions of the network between the workers.
  [[nodiscard]] int side_of(int host) const;
  bool meet_partition(size_t number);
  void notice_partition(size_t number, const std::vector<int>& hosts, int peer);
  void check_cut_off(int host) const;

  enum class Kind { fixed, elastic, restarts } kind_;
  ElasticPolicy::Options options_;
  std::mt19937_64 random_;
  int steps_;
  Seconds now_{};
  std::multimap<Seconds, std::function<void()>> events_;
  std::map<int, Machine> machines_;
  std::map<int, int> machine_of_;  // By the policy's number.
  std::unique_ptr<Policy> policy_;
  const ElasticPolicy* elastic_ = nullptr;  // The same policy, if the job is elastic.
  uint64_t last_connection_ = 0;
  int epoch_ = 1;                           // It is even while there is no launcher.
  bool is_abandoned_ = false;               // A launcher has found nothing to take over.
  std::map<int, std::vector<int>> placed_;  // By machine: its ranks, if those never change.
  size_t stepping_ = 0;                     // The latest generation that has begun to work.
  std::optional<Generation> adopted_;       // Until the launcher that has taken over forms one.
  uint64_t forgotten_ = 0;                  // The latest generations that it knows nothing of.
  bool is_adopting_ = false;                // The policy has not heard of the workers' exits yet.
  std::set<int> majority_;  // Of the hosts, if a partition has struck the generation at work.
  bool stopping_ = false;
  bool aborted_ = false;
};

}  // namespace hvd
