// Runs the workers of one attempt through their agents: it starts and signals them, and carries
// their input, output and results. It decides nothing.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "launcher/hosts/route_finder.h"
#include "launcher/job/job_context.h"
#include "launcher/job/run_function.h"
#include "launcher/policy/effects.h"

namespace hvd {

class WorkerGroup {
 public:
  using ExitHandler = std::function<void(int worker, ExitStatus status, bool after_oom_kill)>;

  WorkerGroup(const JobContext& context, HostPool& pool, const RouteFinder& routes,
              ExitHandler on_exit);
  ~WorkerGroup() { context_.input.cancel(); }

  // Takes a prepared host into the group, unless it is there already.
  void open_host(int host);
  // The same, with the workers that another launcher has started there. Those that have exited
  // count as running until their events are replayed.
  void adopt(int host, const AgentAddress& agent, const std::optional<pb::AgentState>& agent_state);
  // Has the agent end what is left of its workers, and send their last output.
  void finish_host(int host);
  // Finishes every host, and the input.
  void finish();
  // Unless the host is `lost`, its agent has sent its last output.
  void close_host(int host, bool lost);
  [[nodiscard]] bool is_open(int host) const { return hosts_.contains(host); }
  [[nodiscard]] bool has_open_hosts() const { return !hosts_.empty(); }

  // Says which workers are the ranks from now on. `workers` is by rank.
  void set_ranks(std::vector<int> workers);
  [[nodiscard]] std::optional<int> rank_of(int worker) const;
  [[nodiscard]] const std::vector<int>& by_rank() const { return ranks_; }
  // Returns its rank, or while it has none the number that marks its output.
  [[nodiscard]] int label_of(int worker) const { return workers_[worker].label; }
  [[nodiscard]] int host_of(int worker) const { return workers_[worker].host; }
  // Returns "rank 3 on host2", by its label.
  [[nodiscard]] std::string describe(int worker) const;

  // Starts the workers of `ranks`, which are on one open host. They wait until the host has its
  // network variables, and the whole request of horovod.run. `generation` has formed by now.
  void start(const Generation& forecast, std::span<const int> ranks, int max_local_workers,
             uint64_t generation);
  // Starts the host's workers that need wait no longer.
  void start_waiting(int host);
  void signal(int worker, int signal);
  // Gives horovod.run the results of the workers that are the ranks now.
  void publish_results() const;

  // Whether a message from that host is about its own workers. A node may have proved nothing.
  [[nodiscard]] bool is_plausible(int host, const pb::Event& event) const;
  [[nodiscard]] bool runs_on(int worker, int host) const;
  // These three are handed what the agents say.
  void on_event(const pb::Event& event);
  void on_output(int host, const pb::Output& output);
  void on_sent(int host);

 private:
  enum class Stage { receiving_request, open, finishing };
  struct OpenHost {
    explicit OpenHost(EventLoop& loop) : scope(loop) {}

    Stage stage = Stage::receiving_request;
    size_t request_sent = 0;
    pb::Start waiting;      // The workers that are not started yet.
    std::set<int> writers;  // The workers that run, or whose output has not ended.
    CallbackScope scope;
  };
  struct Process {
    int host = -1;
    int label = 0;  // Marks the worker's output: its rank, or while it has none another number.
    int rank = 0;   // The latest that the worker had.
    int local_rank = 0;
    bool running = false;
    int open_ends = 3;  // The process and its two streams each end once.
  };

  [[nodiscard]] WorkerStream stream_of(int worker, bool is_stderr) const;
  void add_torchrun_variables(pb::Start& start, Environment& defaults) const;
  Input::Reader input_reader();
  [[nodiscard]] bool wants_input() const;
  void label_workers();
  void note_exit(int worker, ExitStatus status, bool after_oom_kill);
  void note_end(int worker);
  [[nodiscard]] pb::BatchLogPosition batch_log_position(uint64_t number) const;
  void confirm_output();

  const JobContext& context_;
  HostPool& pool_;
  const RouteFinder& routes_;
  ExitHandler on_exit_;
  std::optional<RunFunction> function_;
  std::unordered_map<int, OpenHost> hosts_;
  std::vector<Process> workers_;  // By id.
  std::vector<int> ranks_;        // The worker of each rank.
  std::set<int> unranked_;        // The workers that run, and have no rank.
  std::vector<int> ended_;        // The workers that have ended completely since set_ranks().
  // By host: tells it of the output that has been handed to the disks' threads.
  std::map<int, Callback> confirmations_;
  bool is_confirming_ = false;
  Timer confirm_timer_;
  CallbackScope scope_;
};

}  // namespace hvd
