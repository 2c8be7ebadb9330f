#include "launcher/run.h"

#include <csignal>

#include "common/random.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/call.h"
#include "launcher/cluster.h"
#include "launcher/expectations.h"
#include "launcher/job.h"
#include "launcher/log.h"
#include "launcher/output.h"
#include "launcher/routes.h"
#include "launcher/worker_environment.h"
#include "proto/frames.h"
#include "proto/variables.h"

namespace hvd {
namespace {

Job::Time now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

bool is_ignored(int signal) {
  struct sigaction current{};
  return ::sigaction(signal, nullptr, &current) == 0 && current.sa_handler == SIG_IGN;
}

// Joins the Job's decisions to the agents, the clock and the terminal. A worker's id is its rank.
class Supervisor : Cluster::Listener, Job::Effects {
 public:
  Supervisor(EventLoop& loop, const JobSpec& spec, Cluster& cluster, const Placement& placement,
             std::optional<Call> call)
      : loop_(loop),
        spec_(spec),
        cluster_(cluster),
        placement_(placement),
        call_(std::move(call)),
        job_(placement, Job::Time(spec.grace_period), *this),
        output_(
            loop, spec.output, placement.size(),
            [this] { interrupt(SIGPIPE, "stopped, because nothing reads the output any more"); }),
        hosts_(cluster.size()),
        timer_(loop),
        impatience_(loop) {}

  // `defaults` is by host.
  Outcome run(std::vector<Environment> defaults) {
    handle_signals();
    cluster_.listen(*this);
    for (int host = 0; host < cluster_.size(); ++host) {
      if (placement_.ranks_on[host].empty()) cluster_.hang_up(host);
      if (!cluster_.connected(host)) continue;
      hosts_[host].defaults = std::move(defaults[host]);
      ++unfinished_;
      on_sent(host);
      cluster_.read_output(host);
    }
    loop_.run_until([this] { return job_.over(); });
    for (int host = 0; host < cluster_.size(); ++host) {
      pb::Command command;
      command.mutable_finish();
      cluster_.send(host, std::move(command));
    }
    if (job_.outcome().interrupted) stop_waiting_soon();
    loop_.run_until([this] { return unfinished_ == 0 || impatient_; });
    cluster_.close();
    return job_.outcome();
  }

 private:
  enum class Stage { receiving_call, started, cancelled };
  struct HostState {
    Environment defaults;
    size_t request_sent = 0;
    Stage stage = Stage::receiving_call;
  };

  void handle_signals() {
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
      if (signal == SIGHUP && is_ignored(signal)) continue;  // As under nohup.
      loop_.on_signal(signal, [this, signal] {
        if (job_.over()) return stop_waiting_soon();
        log_notice(cat("stopping the job; its workers have ", spec_.grace_period, " s",
                       signal == SIGINT ? ", unless you press Ctrl-C again" : ""));
        interrupt(signal, "stopped by " + signal_name(signal));
      });
    }
    for (const int signal : {SIGUSR1, SIGUSR2}) {
      loop_.on_signal(signal, [this, signal] { job_.forward(signal); });
    }
  }

  // Someone who has asked us to stop should not have to wait for a reader that has stalled.
  void stop_waiting_soon() {
    impatience_.start(std::chrono::seconds(3), [this] { impatient_ = true; });
  }

  void interrupt(int signal, const std::string& report) {
    if (job_.over()) return;
    job_.interrupted(signal, report, now());
    wind_timer();
  }

  void wind_timer() {
    const auto deadline = job_.deadline();
    if (!deadline) return timer_.cancel();
    timer_.start(*deadline - now(), [this] {
      job_.tick(now());
      wind_timer();
    });
  }

  void start(int host) {
    pb::Command command;
    pb::Start& start = *command.mutable_start();
    start.set_call(call_.has_value());
    add_variables(hosts_[host].defaults, *start.mutable_defaults());
    for (const int rank : placement_.ranks_on[host]) {
      pb::Start::Worker& worker = *start.add_workers();
      worker.set_id(rank);
      add_variables(rank_variables(placement_, rank, spec_.torch_env), *worker.mutable_variables());
      log_progress(cat("starting ", placement_.describe(rank), ": ", shell_join(spec_.command)));
    }
    hosts_[host].stage = Stage::started;
    cluster_.send(host, std::move(command));
  }

  // A call's request goes first, a piece at a time, so that its size costs no memory.
  void on_sent(int host) override {
    HostState& state = hosts_[host];
    if (state.stage != Stage::receiving_call) return;
    pb::Command command;
    if (call_) command.set_call_request(call_->request_piece(state.request_sent));
    if (command.call_request().empty()) return start(host);
    state.request_sent += command.call_request().size();
    cluster_.send(host, std::move(command));
  }

  void on_event(int host, const pb::Event& event) override {
    if (event.has_rendezvous()) return on_rendezvous(event.rendezvous());
    if (event.has_signalled()) {
      return interrupt(SIGTERM, cat("stopped, because the agent on ", placement_.host_names[host],
                                    " got ", signal_name(event.signalled())));
    }
    const pb::Exited& exited = event.exited();
    const ExitStatus status{exited.code(), exited.signal()};
    log_progress(cat(placement_.describe(exited.worker()), ' ', status.text()));
    job_.exited(exited.worker(), status, now());
    wind_timer();
  }

  void on_rendezvous(const pb::Rendezvous& step) {
    Rendezvous& rendezvous = job_.rendezvous();
    const int rank = step.worker();
    if (step.has_joined()) rendezvous.joined(rank, step.connection());
    if (step.has_contributed()) rendezvous.contributed(rank, step.connection(), step.contributed());
    if (step.has_lost_peer()) rendezvous.lost_peer(rank, step.connection(), step.lost_peer());
    if (step.has_stuck()) job_.stuck(rank, step.stuck());
    if (step.has_withdrew()) rendezvous.withdrew(rank, step.connection());
  }

  void on_output(int host, const pb::Output& output) override {
    const auto read_more = [this, host] { cluster_.read_output(host); };
    if (output.kind() == pb::Output::END) {
      cluster_.hang_up(host);
      --unfinished_;
    } else if (output.kind() == pb::Output::CALL_RESULT) {
      call_.value().add_to_result(output.worker(), output.data());
      read_more();
    } else {
      output_.write(output.worker(), output.kind() == pb::Output::STDERR, output.data(), read_more);
    }
  }

  void on_lost(int host, const std::string& why) override {
    --unfinished_;
    for (const int rank : placement_.ranks_on[host]) output_.finish(rank);
    job_.host_lost(host, why, now());
    if (job_.outcome().status == 0) {
      log_warning(cat("lost the host ", placement_.host_names[host],
                      " after its ranks had finished, ",
                      "so the end of their output may be missing: ", why));
    }
    wind_timer();
  }

  void assign_all(uint64_t generation) override {
    frames::Assignment assignment{.generation = generation,
                                  .secret = secret_,
                                  .interfaces = spec_.network.interfaces,
                                  .first_port = spec_.network.ports.first,
                                  .last_port = spec_.network.ports.last};
    for (const Seat& seat : placement_.seats) {
      if (seat.local_rank == 0) assignment.host_names.push_back(placement_.host_names[seat.host]);
      assignment.host_of_rank.push_back(static_cast<int>(assignment.host_names.size()) - 1);
    }
    deliver_to_all(frames::encode(assignment));
  }

  void gather_all(std::vector<std::string> by_rank) override {
    deliver_to_all(frames::encode(frames::Gathered{std::move(by_rank)}));
  }

  void refuse(int rank, const std::string& reason) override {
    deliver(placement_.seats[rank].host, {rank}, frames::encode(frames::Abort{reason}));
  }

  void abort_all(const std::string& reason) override {
    pb::Command command;
    command.set_abort(reason);
    for (int host = 0; host < cluster_.size(); ++host) cluster_.send(host, command);
  }

  void signal(int rank, int signal) override {
    const int host = placement_.seats[rank].host;
    if (hosts_[host].stage != Stage::started) {
      if (signal == SIGUSR1 || signal == SIGUSR2) return;
      hosts_[host].stage = Stage::cancelled;
      return loop_.post([this, rank, signal] { job_.exited(rank, {.signal = signal}, now()); });
    }
    pb::Command command;
    command.mutable_signal()->set_worker(rank);
    command.mutable_signal()->set_number(signal);
    cluster_.send(host, std::move(command));
  }

  void warn(const std::string& text) override { log_warning(text); }

  void deliver_to_all(const std::string& frame) {
    for (int host = 0; host < cluster_.size(); ++host)
      deliver(host, placement_.ranks_on[host], frame);
  }

  void deliver(int host, const std::vector<int>& ranks, const std::string& frame) {
    pb::Command command;
    command.mutable_deliver()->set_frame(frame);
    for (const int rank : ranks) {
      const Seat& seat = placement_.seats[rank];
      pb::Deliver::Recipient& recipient = *command.mutable_deliver()->add_recipients();
      recipient.set_connection(job_.rendezvous().connection(rank));
      recipient.set_rank(rank);
      recipient.set_local_rank(seat.local_rank);
      recipient.set_cross_rank(seat.cross_rank);
      recipient.set_cross_size(seat.cross_size);
    }
    cluster_.send(host, std::move(command));
  }

  EventLoop& loop_;
  const JobSpec& spec_;
  Cluster& cluster_;
  const Placement& placement_;
  std::optional<Call> call_;
  Job job_;
  Output output_;
  std::vector<HostState> hosts_;
  Timer timer_;
  Timer impatience_;
  std::string secret_ = random_bytes(frames::kSecretBytes);
  int unfinished_ = 0;  // Hosts whose output has not ended.
  bool impatient_ = false;
};

}  // namespace

Outcome run_job(EventLoop& loop, const JobSpec& spec, const std::string& call_directory) {
  // These are meant for workers, and there are none yet.
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  std::optional<Call> call;
  if (!call_directory.empty()) call.emplace(call_directory);
  const std::optional<Requirements> expected = read_expectations(spec);
  Cluster cluster(loop, spec, Cluster::OnProblem::refuse);
  pb::Prepare extras;
  extras.set_list_packages(expected.has_value());
  extras.set_find_port(spec.torch_env);
  cluster.prepare(extras);
  if (expected) enforce_expectations(*expected, spec, cluster);
  const Placement placement = place(spec, cluster.gpus());
  if (!placement.warning.empty()) log_warning(placement.warning);
  auto defaults = network_variables(cluster, spec, placement);
  return Supervisor(loop, spec, cluster, placement, std::move(call)).run(std::move(defaults));
}

}  // namespace hvd
