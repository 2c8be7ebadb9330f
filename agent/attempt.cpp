#include "agent/attempt.h"

#include <algorithm>
#include <csignal>

#include "common/error.h"
#include "common/io.h"
#include "common/open_files.h"
#include "common/random.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "proto/python_state.h"

namespace hvd {
namespace {

// Between Abort and SIGTERM, as in the launcher's policies.
constexpr std::chrono::seconds kAbortDelay{1};
constexpr std::chrono::seconds kKillTimeout{10};
// A worker costs two pipes, and its connection for the rendezvous.
constexpr size_t kFilesPerWorker = 3;
constexpr auto worker_is_done = [](const auto& entry) { return entry.second->done(); };

}  // namespace

Attempt::Attempt(Context context)
    : context_(std::move(context)),
      request_(context_.request),
      rendezvous_(context_.loop,
                  {.report = context_.report,
                   .on_delivered =
                       [this](int worker, uint64_t connection, const frames::Frame& frame) {
                         keeper_.note(worker, connection, frame);
                       }}),
      relay_(context_.loop,
             {.on_delivery = [this](const pb::Deliver& given) { rendezvous_.deliver(given); },
              .report = context_.report}),
      monitor_(context_.loop, context_.report),
      debugging_name_("hvdrun-" + random_hex(12)),
      breakpoints_(context_.loop, debugging_name_,
                   {.report = context_.report,
                    .on_hold = std::bind_front(&WorkerMonitor::hold_timeouts, &monitor_)}),
      deadline_(context_.loop),
      grace_timer_(context_.loop),
      scope_(context_.loop) {}

bool Attempt::is_done() const {
  return kill_timed_out_ || std::ranges::all_of(workers_, worker_is_done);
}

void Attempt::relay_signal(int signal) {
  for (auto& [id, worker] : workers_) worker->relay(signal);
}

void Attempt::resume_output() {
  for (auto& [id, worker] : workers_) worker->resume_output();
}

void Attempt::handle_command(const pb::Command& command) {
  keeper_.note(command);
  switch (command.kind_case()) {
    case pb::Command::kPrepare:
      has_begun_ = true;
      return relay_.set_failure_timeout(command.prepare().failure_timeout());
    case pb::Command::kProbe:
      return probe(command.probe());
    case pb::Command::kCallRequest:
      if (write_all(call_request(), command.call_request())) return;
      fail(ErrorKind::system, "cannot store the call: ", write_error_text(errno));
    case pb::Command::kStart:
      return start(command.start());
    case pb::Command::kDeliver:
      return relay_.deliver(command.deliver());
    case pb::Command::kAbort:
      return rendezvous_.abort(command.abort());
    case pb::Command::kSignal:
      return signal(command.signal().worker(), command.signal().number());
    case pb::Command::kInput:
      has_fed_input_ = true;
      for (auto& [id, worker] : workers_) worker->feed(command.input());
      return;
    case pb::Command::kOfferInput:
      for (auto& [id, worker] : workers_) worker->offer_input();
      return;
    case pb::Command::kSampleRequest:
      return monitor_.sample_workers(command.sample_request());
    case pb::Command::kTraceRequest:
      return monitor_.trace_workers(command.trace_request(), debugging_name_);
    case pb::Command::kHoldTimeouts:
      return breakpoints_.hold_timeouts(command.hold_timeouts());
    case pb::Command::kDebuggerInput:
      return breakpoints_.feed(command.debugger_input());
    case pb::Command::kEnding:
      return;
    case pb::Command::kFinish:
      return finish();
    default:
      fail(ErrorKind::system, "the agent received a command that it does not know");
  }
}

void Attempt::on_prepared() {
  monitor_.configure(context_.prepared.process.environment);
  pb::Event event;
  *event.mutable_prepared() = context_.prepared.report;
  if (request_.listen())
    probe_listener_.emplace(context_.loop, request_, *event.mutable_prepared());
  context_.report(std::move(event));
}

void Attempt::probe(const pb::Probe& request) {
  scope_.in_background(
      [request] {
        pb::Event event;
        *event.mutable_probed() = probe_targets(request);
        return event;
      },
      context_.report);
}

int Attempt::call_request() {
  if (!call_request_) call_request_ = private_memory_file("hvdrun-call-request");
  return call_request_.get();
}

void Attempt::start(const pb::Start& request) {
  probe_listener_.reset();
  // Finished workers are dropped, because an elastic job may go through any number of them.
  std::erase_if(workers_, worker_is_done);
  const size_t count = workers_.size() + request.workers().size();
  const size_t files = count * (kFilesPerWorker + (request.call() ? 1 : 0));
  need_open_files(files, "there for " + counted(static_cast<int64_t>(count), "worker"));
  if (request.relay() && !relay_.listens() && open_files_fit(files + TableRelay::kOpenFiles)) {
    open_relay();
  }
  // Retries at a process limit must be short, because no heartbeat is sent meanwhile.
  const auto spawn_deadline =
      std::chrono::steady_clock::now() +
      std::min(kLimitRetryTimeout, std::chrono::duration<double>(request_.failure_timeout() / 3));
  context_.fork_servers.expect_changes();
  for (const pb::Start::Worker& entry : request.workers()) {
    start_worker(request, entry, spawn_deadline - std::chrono::steady_clock::now());
  }
}

void Attempt::start_worker(const pb::Start& request, const pb::Start::Worker& entry,
                           std::chrono::duration<double> spawn_timeout) {
  const int id = entry.id();
  Worker::Spec spec{.process = worker_process(request_, context_.prepared, request, entry),
                    .takes_input = entry.takes_input(),
                    .spawn_timeout = spawn_timeout};
  WorkerProcess& process = spec.process;
  for (auto& [name, value] : rendezvous_.register_worker(id)) process.set_own(name, value);
  for (auto& [name, value] : breakpoints_.register_worker(id)) process.set_own(name, value);
  if (request.call()) {
    spec.call_result = private_memory_file("hvdrun-call-result");
    process.set_own("HVDRUN_CALL_REQUEST", path_for_others(call_request()));
    process.set_own("HVDRUN_CALL_RESULT", path_for_others(spec.call_result.get()));
  }
  WorkerSampler& sampler = monitor_.watch(id);
  process.files = sampler.files();
  if (process.common.environment.contains("TORCHELASTIC_RUN_ID")) {
    process.files[python_state::kTorchErrorVariable] =
        process.files.at(python_state::kErrorVariable);
  }
  if (request_.warm_start()) {
    const bool is_per_slot = request.bind() || request_.virtual_local_rank();
    spec.fork_server = &context_.fork_servers.get(is_per_slot ? entry.local_rank() : 0);
    spec.fork_server->configure(process,
                                context_.prepared.is_python && !context_.prepared.is_wrapped);
  }
  Worker::Handlers handlers{.on_started = std::bind_front(&WorkerSampler::transfer_files, &sampler),
                            .on_exit = std::bind_front(&Attempt::report_exit, this),
                            .on_done = [this] { end_output_when_done(); },
                            .on_output = context_.send_output,
                            .report = context_.report};
  auto worker = std::make_unique<Worker>(context_.loop, context_.launcher, context_.subreapers, id,
                                         std::move(spec), std::move(handlers));
  workers_.emplace(id, std::move(worker)).first->second->start();
}

void Attempt::open_relay() {
  std::vector<std::string> addresses;
  for (const InterfaceAddress& own : offered_addresses(request_)) {
    addresses.push_back(own.address.text());
  }
  if (addresses.empty()) return;
  try {
    relay_.listen(open_tcp_listener(false, request_.first_port(), request_.last_port()), addresses);
  } catch (const std::exception&) {
    return;  // Other hosts will relay instead, or the launcher.
  }
}

void Attempt::signal(int worker, int number) {
  const auto found = workers_.find(worker);
  if (found == workers_.end()) return;
  if (number == SIGTERM) monitor_.report_if_blocked(worker);
  if (number != SIGUSR1 && number != SIGUSR2) breakpoints_.release(worker);
  found->second->signal(number);
}

void Attempt::note(const pb::Event& event) {
  keeper_.note(event);
  if (event.rendezvous().has_stuck()) stuck_.push_back(event.rendezvous().worker());
}

void Attempt::report_exit(pb::Exited exited) {
  rendezvous_.drain(exited.worker());
  breakpoints_.release(exited.worker());
  *exited.mutable_progress() = monitor_.forget(exited.worker());
  const bool failed = exited.code() != 0 || exited.signal() != 0;
  exited.set_after_oom_kill(failed && context_.oom_watch.killed_recently());
  if (failed && exited.before_any_signal() && !failure_ && !request_.survives_failures()) {
    failure_ = cat("rank ", keeper_.first_rank(exited.worker()), ' ',
                   ExitStatus{exited.code(), exited.signal()}.text());
  }
  pb::Event event;
  *event.mutable_exited() = std::move(exited);
  context_.report(std::move(event));
  clean_up_exited_orphans();
}

void Attempt::finish() {
  finishing_ = true;
  clean_up_workers();
  end_output_when_done();
}

void Attempt::end_output_when_done() {
  const auto done = [this](const auto& entry) {
    return entry.second->done() || (kill_timed_out_ && !entry.second->tree_gone());
  };
  if (!finishing_ || !std::ranges::all_of(workers_, done)) return;
  finishing_ = false;
  pb::Output end;
  end.set_kind(pb::Output::END);
  end.set_is_reusable(std::ranges::all_of(workers_, worker_is_done));
  context_.send_output(std::move(end));
}

pb::AgentState Attempt::hand_over() {
  relay_.cancel_deliveries();
  breakpoints_.hand_over();
  // The new launcher stops the job if rank 0 reads on, which only a byte that it takes can show.
  if (!keeper_.is_within_input() || !std::exchange(has_fed_input_, true)) {
    const std::string bytes(keeper_.is_within_input() ? 1 : 0, '\0');
    for (auto& [id, worker] : workers_) worker->feed(bytes);
  }
  return keeper_.agent_state();
}

void Attempt::act_without_launcher() {
  for (const int id : std::exchange(stuck_, {})) signal(id, SIGKILL);
  if ((!failure_ && !keeper_.is_ending()) || std::exchange(is_stopping_workers_, true)) return;
  if (!keeper_.is_ending()) rendezvous_.abort(*failure_);
  clean_up_exited_orphans();
  grace_timer_.start(kAbortDelay, [this] {
    for (auto& [id, worker] : workers_) worker->stop();
    grace_timer_.start(std::chrono::duration<double>(request_.grace_period()), [this] {
      for (auto& [id, worker] : workers_) worker->signal(SIGKILL);
    });
  });
}

// The workers get no Abort, because they may need each other to save a checkpoint.
void Attempt::abandon() {
  is_stopping_workers_ = true;
  rendezvous_.refuse_requests("the launcher is gone, or this host cannot reach it");
  for (auto& [id, worker] : workers_) {
    breakpoints_.release(id);
    if (!worker->got_sigterm()) worker->signal(SIGTERM);
  }
  clean_up_exited_orphans();
  deadline_.start(std::chrono::duration<double>(request_.grace_period()),
                  [this] { clean_up_workers(); });
}

// Processes that the last worker leaves behind should not use up the grace period.
void Attempt::clean_up_exited_orphans() {
  const auto exited = [](const auto& entry) { return entry.second->exited(); };
  if (!is_stopping_workers_ || !std::ranges::all_of(workers_, exited)) return;
  for (auto& [id, worker] : workers_) worker->clean_up();
}

void Attempt::clean_up_workers() {
  for (auto& [id, worker] : workers_) worker->clean_up();
  deadline_.start(kKillTimeout, [this] {
    kill_timed_out_ = true;
    end_output_when_done();
  });
}

}  // namespace hvd
