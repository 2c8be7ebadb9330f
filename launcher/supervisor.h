// One attempt at a job, from the start of its workers: joins the Job's decisions to the agents, the
// clock and the terminal. A worker's id is its rank.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/call.h"
#include "launcher/cluster.h"
#include "launcher/examiner.h"
#include "launcher/input.h"
#include "launcher/job.h"
#include "launcher/output.h"
#include "launcher/recorder.h"

namespace hvd {

// What outlasts an attempt.
struct Surroundings {
  EventLoop& loop;
  const JobSpec& spec;
  Recorder& recorder;
  Input& input;
  Output& output;
};

class Supervisor : Cluster::Listener, Job::Effects {
 public:
  Supervisor(const Surroundings& around, Cluster& cluster, const Placement& placement,
             std::optional<Call> call);
  ~Supervisor() override;

  // `defaults` is by host.
  Outcome run(std::vector<Environment> defaults);

  // As Job's members of these names.
  void interrupt(int signal, const std::string& report);
  void kill();
  void forward(int signal) { job_.forward(signal); }
  [[nodiscard]] bool over() const { return job_.over(); }

  // Someone who has asked us to stop should not have to wait for a reader that has stalled.
  void stop_waiting_soon();
  void look(Examiner::Asker asker) { examiner_.look(std::move(asker)); }

 private:
  enum class Stage { receiving_call, started, cancelled };
  struct HostState {
    Environment defaults;
    size_t request_sent = 0;
    Stage stage = Stage::receiving_call;
  };

  void on_event(int host, const pb::Event& event) override;
  void on_output(int host, const pb::Output& output) override;
  void on_sent(int host) override;
  void on_lost(int host, const std::string& why) override;

  void assign_all(uint64_t generation) override;
  void gather_all(std::vector<std::string> by_rank) override;
  void refuse(int rank, const std::string& reason) override;
  void abort_all(const std::string& reason) override;
  void signal(int rank, int signal) override;
  void warn(const std::string& text) override;

  void start(int host);
  void pass_input();
  void on_rendezvous(const pb::Rendezvous& step);
  void on_exit(int rank, ExitStatus status);
  void wind_timer();
  void deliver_to_all(const std::string& frame);
  void deliver(int host, const std::vector<int>& ranks, const std::string& frame);
  [[nodiscard]] Outcome outcome() const;
  // For a callback that may come after this attempt.
  Callback while_alive(Callback callback) const;

  EventLoop& loop_;
  const JobSpec& spec_;
  Recorder& recorder_;
  Input& input_;
  Output& output_;
  Cluster& cluster_;
  const Placement& placement_;
  std::optional<Call> call_;
  Job job_;
  Examiner examiner_;
  std::vector<HostState> hosts_;
  Timer timer_;
  Timer impatience_;
  std::string secret_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  int unfinished_ = 0;  // Hosts whose output has not ended.
  bool impatient_ = false;
};

}  // namespace hvd
