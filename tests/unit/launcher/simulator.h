// Simulated hosts and workers around the real ElasticPolicy. It checks, at every decision, what
// must hold in any history.
#pragma once

#include <functional>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "launcher/policy/elastic/elastic_policy.h"

namespace hvd {

class Simulator : ElasticPolicy::Effects {
 public:
  static constexpr Seconds kStallShutdown{20};

  struct Process {
    enum class Doing { importing, joining, forming, synchronising, training, recovering, ending };

    int host = 0;
    int local_rank = 0;
    Doing doing = Doing::importing;
    bool alive = true;
    bool reported = false;  // The launcher has heard that it is gone.
    bool hung = false;
    bool has_notice = false;
    uint64_t connection = 0;
    uint64_t generation = 0;
    frames::Holding holding;
    int steps = 0;         // As of its last commit.
    uint64_t weights = 0;  // Differs unless the same steps were taken.
  };

  Simulator(const ElasticPolicy::Options& options, uint64_t seed, int steps);

  void at(double seconds, std::function<void()> event);
  // Until the job is over, and throws if it never is.
  Outcome run();

  // Hosts are called h0, h1 and so on. Zero slots takes one off the list.
  void offer(int host, int slots);
  void drain(int host);
  void lose(int host);
  void kill(int worker);
  void hang(int worker);
  void interrupt();
  int pick(int count) { return static_cast<int>(random_() % count); }
  int any_worker() { return processes.empty() ? 0 : pick(static_cast<int>(processes.size())); }
  [[nodiscard]] double now() const { return now_.count(); }

  std::vector<Process> processes;  // By worker.
  std::vector<Generation> generations;
  std::vector<std::string> lines;
  std::set<int> unreachable;
  std::set<int> isolated;      // Hosts that reach the launcher, but no other host.
  std::set<int> broken;        // Hosts whose workers die before they join.
  int kills_in_commit = 0;     // Percent of commits in which a worker dies.
  int kills_in_recovery = 0;   // The same, of the phases of forming and synchronising.
  int step_that_crashes = -1;  // Its last rank, every time.
  int rollbacks = 0;
  int steps_done = 0;  // Committed by all the ranks of some generation.

 private:
  struct Machine {
    int slots = 0;
    int index = -1;  // The hosts's.
    int link = 0;    // Odd while its agent is connected.
    bool lost = false;
    Seconds up{};  // When the latest message each way arrives, so that none overtakes it.
    Seconds down{};
  };

  void reach(int host, const Host& address) override;
  void release(int host) override;
  void start(const Generation& forecast, int first) override;
  void assign(const Generation& generation) override;
  void gather(std::vector<std::string> by_rank) override;
  void send(const WorkerState& worker, const frames::Frame& frame) override;
  void signal(int worker, int signal) override;
  void tell(const std::string& kind, const std::string& text) override;
  void warn(const std::string& text) override { lines.push_back(text); }
  void stopping(const std::string& why) override;

  void check(const Generation& generation);
  void after(double most, std::function<void()> event);
  void to_launcher(int host, std::function<void()> event);
  void to_worker(int worker, uint64_t connection, std::function<void(Process&)> event);
  void join(int worker);
  void recover(int worker, std::optional<int> blamed);
  void exit(int worker, ExitStatus status);
  void step(size_t number, Seconds stalled_since);
  bool meet_partition(const Generation& generation);
  void commit(const Generation& generation);

  ElasticPolicy::Options options_;
  std::mt19937_64 random_;
  int steps_;
  Seconds now_{};
  std::multimap<Seconds, std::function<void()>> agenda_;
  std::map<int, Machine> machines_;
  std::map<int, int> machine_of_;  // By the hosts's index.
  ElasticPolicy policy_;
  uint64_t last_connection_ = 0;
  bool stopping_ = false;
};

}  // namespace hvd
