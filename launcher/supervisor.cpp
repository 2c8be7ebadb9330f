#include "launcher/supervisor.h"

#include <csignal>

#include "common/random.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/log.h"
#include "launcher/worker_environment.h"
#include "proto/frames.h"
#include "proto/variables.h"

namespace hvd {
namespace {

Job::Time now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

}  // namespace

Supervisor::Supervisor(const Surroundings& around, Cluster& cluster, const Placement& placement,
                       std::optional<Call> call)
    : loop_(around.loop),
      spec_(around.spec),
      recorder_(around.recorder),
      input_(around.input),
      output_(around.output),
      cluster_(cluster),
      placement_(placement),
      call_(std::move(call)),
      job_(placement, Job::Time(spec_.grace_period), *this),
      examiner_(loop_, cluster, placement, recorder_),
      hosts_(cluster.size()),
      timer_(loop_),
      impatience_(loop_),
      secret_(random_bytes(frames::kSecretBytes)) {}

Supervisor::~Supervisor() {
  input_.cancel();
}

Outcome Supervisor::run(std::vector<Environment> defaults) {
  cluster_.listen(*this);
  for (int host = 0; host < cluster_.size(); ++host) {
    if (placement_.ranks_on[host].empty()) cluster_.hang_up(host);
    if (!cluster_.connected(host)) continue;
    hosts_[host].defaults = std::move(defaults[host]);
    ++unfinished_;
    on_sent(host);
    cluster_.read_output(host);
  }
  loop_.run_until([this] { return job_.over() && !examiner_.is_reporting(); });
  input_.cancel();
  for (int host = 0; host < cluster_.size(); ++host) {
    pb::Command command;
    command.mutable_finish();
    cluster_.send(host, std::move(command));
  }
  if (job_.outcome().interrupted) stop_waiting_soon();
  loop_.run_until([this] { return unfinished_ == 0 || impatient_; });
  cluster_.close();
  examiner_.close();
  return outcome();
}

void Supervisor::interrupt(int signal, const std::string& report) {
  if (job_.over()) return;
  recorder_.stopping(report);
  job_.interrupted(signal, report, now());
  wind_timer();
}

void Supervisor::kill() {
  job_.kill(now());
  wind_timer();
}

void Supervisor::stop_waiting_soon() {
  impatience_.start(std::chrono::seconds(3), [this] { impatient_ = true; });
}

void Supervisor::wind_timer() {
  const auto deadline = job_.deadline();
  if (!deadline) return timer_.cancel();
  timer_.start(*deadline - now(), [this] {
    job_.tick(now());
    wind_timer();
  });
}

void Supervisor::start(int host) {
  pb::Command command;
  pb::Start& start = *command.mutable_start();
  start.set_call(call_.has_value());
  // So that the runtime gives up on a peer's host when the launcher does.
  hosts_[host].defaults["HOROVOD_GLOO_TIMEOUT_SECONDS"] = cat(spec_.failure_timeout);
  add_variables(hosts_[host].defaults, *start.mutable_defaults());
  for (const int rank : placement_.ranks_on[host]) {
    pb::Start::Worker& worker = *start.add_workers();
    worker.set_id(rank);
    worker.set_takes_input(rank == 0 && input_.is_open());
    Environment variables = rank_variables(placement_, rank, spec_.torch_env);
    variables["HVDRUN_JOB_ID"] = recorder_.record().id;
    variables["HVDRUN_ATTEMPT"] = cat(recorder_.record().attempt);
    add_variables(variables, *worker.mutable_variables());
    log_progress(cat("starting ", placement_.describe(rank), ": ", shell_join(spec_.command)));
  }
  hosts_[host].stage = Stage::started;
  cluster_.send(host, std::move(command));
  if (host == placement_.seats[0].host) pass_input();
}

// One piece at a time, so that a rank that does not read holds up the writer and fills no memory.
void Supervisor::pass_input() {
  if (!input_.is_open() || job_.over()) return;
  input_.read([this](const std::string& bytes) {
    pb::Command command;
    command.set_input(bytes);
    cluster_.send(placement_.seats[0].host, std::move(command));
  });
}

// A call's request goes first, a piece at a time, so that its size costs no memory.
void Supervisor::on_sent(int host) {
  HostState& state = hosts_[host];
  if (state.stage != Stage::receiving_call) return;
  pb::Command command;
  if (call_) command.set_call_request(call_->request_piece(state.request_sent));
  if (command.call_request().empty()) return start(host);
  state.request_sent += command.call_request().size();
  cluster_.send(host, std::move(command));
}

void Supervisor::on_event(int host, const pb::Event& event) {
  if (event.has_rendezvous()) on_rendezvous(event.rendezvous());
  if (event.has_input_taken()) pass_input();
  if (event.has_observed()) examiner_.observed(host, event.observed());
  if (event.has_signalled()) {
    interrupt(SIGTERM, cat("stopped, because the agent on ", placement_.host_names[host], " got ",
                           signal_name(event.signalled())));
  }
  if (event.has_exited()) {
    const pb::Exited& exited = event.exited();
    if (exited.after_oom_kill()) job_.saw_oom_kill(exited.worker());
    on_exit(exited.worker(), {exited.code(), exited.signal()});
  }
}

void Supervisor::on_exit(int rank, ExitStatus status) {
  log_progress(cat(placement_.describe(rank), ' ', status.text()));
  recorder_.exited(rank, status);
  job_.exited(rank, status, now());
  wind_timer();
}

void Supervisor::on_rendezvous(const pb::Rendezvous& step) {
  Rendezvous& rendezvous = job_.rendezvous();
  const int rank = step.worker();
  if (step.has_joined()) rendezvous.joined(rank, step.connection());
  if (step.has_contributed()) rendezvous.contributed(rank, step.connection(), step.contributed());
  if (step.has_lost_peer()) rendezvous.lost_peer(rank, step.connection(), step.lost_peer());
  if (step.has_stuck()) job_.stuck(rank, step.stuck());
  if (step.has_stalled()) examiner_.stalled();
  if (step.has_withdrew()) rendezvous.withdrew(rank, step.connection());
}

void Supervisor::on_output(int host, const pb::Output& output) {
  const Callback read_more = while_alive([this, host] { cluster_.read_output(host); });
  if (output.kind() == pb::Output::END) {
    cluster_.hang_up(host);
    --unfinished_;
  } else if (output.kind() == pb::Output::CALL_RESULT) {
    call_.value().add_to_result(output.worker(), output.data());
    read_more();
  } else {
    output_.write({output.worker(), output.kind() == pb::Output::STDERR}, output.data(), read_more);
  }
}

void Supervisor::on_lost(int host, const std::string& why) {
  --unfinished_;
  for (const int rank : placement_.ranks_on[host]) {
    output_.finish(rank);
    recorder_.lost(rank);
  }
  examiner_.host_lost(host);
  job_.host_lost(host, why, now());
  if (job_.outcome().status == 0) {
    log_warning(cat("lost the host ", placement_.host_names[host],
                    " after its ranks had finished, ",
                    "so the end of their output may be missing: ", why));
  }
  wind_timer();
}

void Supervisor::assign_all(uint64_t generation) {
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

void Supervisor::gather_all(std::vector<std::string> by_rank) {
  deliver_to_all(frames::encode(frames::Gathered{std::move(by_rank)}));
}

void Supervisor::refuse(int rank, const std::string& reason) {
  deliver(placement_.seats[rank].host, {rank}, frames::encode(frames::Abort{reason}));
}

void Supervisor::abort_all(const std::string& reason) {
  pb::Command command;
  command.set_abort(reason);
  recorder_.stopping(reason);
  for (int host = 0; host < cluster_.size(); ++host) cluster_.send(host, command);
}

void Supervisor::signal(int rank, int signal) {
  const int host = placement_.seats[rank].host;
  if (hosts_[host].stage != Stage::started) {
    if (signal == SIGUSR1 || signal == SIGUSR2) return;
    hosts_[host].stage = Stage::cancelled;
    return loop_.post(while_alive([this, rank, signal] { on_exit(rank, {.signal = signal}); }));
  }
  pb::Command command;
  command.mutable_signal()->set_worker(rank);
  command.mutable_signal()->set_number(signal);
  cluster_.send(host, std::move(command));
}

void Supervisor::warn(const std::string& text) {
  log_warning(text);
  recorder_.note("warning", text);
}

void Supervisor::deliver_to_all(const std::string& frame) {
  for (int host = 0; host < cluster_.size(); ++host)
    deliver(host, placement_.ranks_on[host], frame);
}

void Supervisor::deliver(int host, const std::vector<int>& ranks, const std::string& frame) {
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

Outcome Supervisor::outcome() const {
  Outcome outcome = job_.outcome();
  if (!outcome.rank || outcome.host_lost) return outcome;
  const std::vector<std::string> lines = output_.last_errors(*outcome.rank);
  if (lines.empty()) return outcome;
  outcome.evidence = cat("the standard error of ", placement_.describe(*outcome.rank),
                         " ends with:\n  | ", join(lines, "\n  | "));
  return outcome;
}

Callback Supervisor::while_alive(Callback callback) const {
  return [alive = std::weak_ptr(alive_), callback = std::move(callback)] {
    if (!alive.expired()) callback();
  };
}

}  // namespace hvd
