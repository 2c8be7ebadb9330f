// One attempt at a job, from the start of its workers. This is what static and elastic jobs share:
// the traffic between the agents, the terminal and the record. A subclass joins it to the pure
// state machine that makes the decisions.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "launcher/history/job_recorder.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/job/frame_sender.h"
#include "launcher/job/run_function.h"
#include "launcher/job/worker_output.h"
#include "launcher/monitor/status_collector.h"
#include "launcher/output/input.h"
#include "proto/frames.h"

namespace hvd {

// What outlasts an attempt.
struct JobContext {
  EventLoop& loop;
  const JobSpec& spec;
  JobRecorder& recorder;
  Input& input;
  WorkerOutput& output;
};

class Supervisor : protected HostPool::Listener {
 public:
  ~Supervisor() override;

  // The launcher was told to stop. A second SIGINT cuts the grace period short, as kill() does.
  virtual void interrupt(int signal, const std::string& report) = 0;
  virtual void kill() = 0;
  // Passes a signal to the workers, and changes nothing.
  virtual void forward(int signal) = 0;
  [[nodiscard]] virtual bool over() const = 0;

  // Someone who has asked us to stop should not have to wait for a reader that has stalled.
  void stop_waiting_soon();
  void request_status(StatusCollector::StatusCallback callback);

 protected:
  Supervisor(const JobContext& around, HostPool& pool, std::optional<RunFunction> call);

  static std::chrono::duration<double> now();

  virtual void on_rendezvous(const pb::Rendezvous& step) = 0;
  virtual void on_exit(int worker, ExitStatus status, bool after_oom_kill) = 0;
  virtual void on_agent_signalled(int host, int signal) = 0;
  // It has written its last output, after finish_host().
  virtual void on_finished(int /*host*/) {}
  void on_event(int host, const pb::Event& event) override;
  void on_lost(int host, const std::string& why) override;

  // Takes a prepared host into the job. Its workers wait for set_defaults().
  void open_host(int host);
  // `defaults` are for the workers that start there from now on, and lack those variables.
  void set_defaults(int host, Environment defaults);
  // Ends what is left of its workers, and hangs up once their output has come.
  void finish_host(int host);
  // Says who the ranks are from now on: `workers` is by rank. `placement` must outlive that.
  void set_ranks(const Placement& placement, std::vector<int> workers);
  // Starts the workers of `ranks`, which are on one host. They divide its cores among `sharers`.
  void start_workers(const Placement& placement, std::span<const int> ranks,
                     const std::vector<int>& workers, int sharers);
  void signal_worker(int worker, int signal);

  [[nodiscard]] frames::Assignment assignment(const Placement& placement,
                                              uint64_t generation) const;
  void note_warning(const std::string& text);

  void await_workers();
  // Collects the last output, and hangs up on the agents.
  void conclude(bool interrupted);
  // The end of the worker's standard error, under a heading, or nothing.
  [[nodiscard]] std::string evidence(int worker, const std::string& description) const;
  // For a callback that may come after this attempt.
  [[nodiscard]] Callback while_alive(Callback callback) const;

  EventLoop& loop_;
  const JobSpec& spec_;
  JobRecorder& recorder_;
  WorkerOutput& output_;
  HostPool& pool_;
  FrameSender sender_;
  std::optional<RunFunction> function_;

 private:
  enum class Stage { closed, receiving_call, open, finishing };
  struct HostState {
    Stage stage = Stage::closed;
    std::optional<Environment> defaults;
    size_t request_sent = 0;
    pb::Start waiting;      // For the defaults, and for the call's request to arrive.
    std::set<int> writers;  // Its workers that run, or whose output has not ended.
  };
  struct Started {
    int host = 0;
    int label = 0;  // Marks its output: its rank, or while it has none a number of its own.
    int rank = 0;   // Its latest.
    bool running = false;
    int open_ends = 3;  // Of its process and its two streams.
  };

  void on_output(int host, const pb::Output& output) override;
  void on_sent(int host) override;
  void send_start(int host);
  Input::Reader input_reader();
  void pass_input();
  void label_workers();
  void note_exit(int worker, ExitStatus status, bool after_oom_kill);
  void note_samples(int host, const pb::SampleReply& answer);
  void note_end(int worker);
  void close_host(int host);
  [[nodiscard]] std::optional<int> rank_of(int worker) const;

  Input& input_;
  std::vector<HostState> hosts_;
  std::vector<Started> started_;  // By worker.
  std::vector<int> ranks_;        // Their workers.
  std::set<int> unranked_;        // The workers that run, and are not among those.
  std::vector<int> ended_;        // The workers of which nothing has been left since set_ranks().
  std::optional<StatusCollector> status_collector_;
  Timer impatience_;
  std::string secret_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  int open_hosts_ = 0;
  bool impatient_ = false;
};

}  // namespace hvd
