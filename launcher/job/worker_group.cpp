#include "launcher/job/worker_group.h"

#include <csignal>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/job/frame_sender.h"
#include "launcher/output/log.h"
#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// This worker, the first rank 0, gets the launcher's standard input.
constexpr int kReadingWorker = 0;

// Each confirmation is a message. What is not confirmed when a launcher dies is written again.
constexpr std::chrono::milliseconds kConfirmPause{10};

// A narrow range may be just enough for the ranks, and the launcher cannot know how many names,
// containers or jobs share a machine's ports.
bool has_spare_ports(const PortRange& ports) {
  constexpr int kPlenty = 1000;
  return ports.first == 0 || ports.last - ports.first + 1 >= kPlenty;
}

}  // namespace

WorkerGroup::WorkerGroup(const JobContext& context, HostPool& pool, const RouteFinder& routes,
                         ExitHandler on_exit)
    : context_(context),
      pool_(pool),
      routes_(routes),
      on_exit_(std::move(on_exit)),
      confirm_timer_(context.loop),
      scope_(context.loop) {
  if (context.function_directory.empty()) return;
  function_.emplace(context.function_directory, context.spec.resizes_in_place());
}

void WorkerGroup::open_host(int host) {
  if (!hosts_.try_emplace(host, context_.loop).second) return;
  pool_.send_batch_log_position(host, batch_log_position(0));
  on_sent(host);
  pool_.read_output(host);
}

void WorkerGroup::adopt(int host, const AgentAddress& agent,
                        const std::optional<pb::AgentState>& agent_state) {
  open_host(host);
  const auto add = [&](int id, int rank, int local_rank, bool running) {
    if (id >= std::ssize(workers_)) workers_.resize(id + 1);
    workers_[id] = {
        .host = host, .label = rank, .rank = rank, .local_rank = local_rank, .running = running};
    if (!running) return;
    unranked_.insert(id);
    hosts_.at(host).writers.insert(id);
  };
  for (int local = 0; local < std::ssize(agent.ranks); ++local) {
    add(agent.ranks[local], agent.ranks[local], local, true);
  }
  if (!agent_state) return;
  for (const pb::AgentState::Worker& worker : agent_state->workers()) {
    const bool has_rank = worker.assignment().generation() != 0;
    add(worker.id(), has_rank ? worker.assignment().rank() : worker.first_rank(),
        worker.local_rank(), worker.exit_time() == 0 || !worker.events().empty());
  }
}

void WorkerGroup::finish_host(int host) {
  if (!hosts_.contains(host)) return;
  if (std::exchange(hosts_.at(host).stage, Stage::finishing) == Stage::finishing) return;
  pb::Command command;
  command.mutable_finish();
  pool_.send(host, command);
}

void WorkerGroup::finish() {
  context_.input.cancel();
  for (const auto& [host, state] : hosts_) finish_host(host);
}

void WorkerGroup::close_host(int host, bool lost) {
  const auto closed = hosts_.extract(host);
  if (!closed || !lost) return;
  for (const int id : closed.mapped().writers) {
    Process& worker = workers_[id];
    worker.running = false;
    ended_.push_back(id);
    for (const bool is_stderr : {false, true}) {
      context_.output.write(stream_of(id, is_stderr), "", [] {});
    }
    if (const auto rank = rank_of(id)) context_.recorder.lost(*rank);
  }
}

void WorkerGroup::set_ranks(std::vector<int> workers) {
  unranked_.insert(ranks_.begin(), ranks_.end());
  ranks_ = std::move(workers);
  // A job that goes on without these workers will not quote their errors.
  for (const int worker : std::exchange(ended_, {})) context_.output.forget(worker);
  workers_.resize(std::max<size_t>(workers_.size(), std::ranges::max(ranks_) + 1));
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    workers_[ranks_[rank]].label = workers_[ranks_[rank]].rank = rank;
  }
  label_workers();
}

// A worker that is about to join or to leave keeps its label, unless a running one has that too.
void WorkerGroup::label_workers() {
  std::erase_if(unranked_, [this](int id) { return !workers_[id].running || rank_of(id); });
  const int size = static_cast<int>(ranks_.size());
  std::set<int> taken;
  std::vector<int> clashing;
  for (const int id : unranked_) {
    const int label = workers_[id].label;
    const bool is_a_ranks = label < size && workers_[ranks_[label]].running;
    if (is_a_ranks || !taken.insert(label).second) clashing.push_back(id);
  }
  int next = size;
  for (const int id : clashing) {
    while (taken.contains(next)) ++next;
    workers_[id].label = next++;
  }
}

std::optional<int> WorkerGroup::rank_of(int worker) const {
  const int rank = workers_.at(worker).rank;
  return rank < std::ssize(ranks_) && ranks_[rank] == worker ? std::optional(rank) : std::nullopt;
}

std::string WorkerGroup::describe(int worker) const {
  return cat("rank ", label_of(worker), " on ", pool_.address(host_of(worker)).name);
}

void WorkerGroup::start(const Generation& forecast, std::span<const int> ranks,
                        int max_local_workers, uint64_t generation) {
  const JobSpec& spec = context_.spec;
  const Placement& placement = forecast.placement;
  const int host = placement.slots[ranks[0]].host;
  OpenHost& state = hosts_.at(host);
  state.waiting.set_max_local_workers(max_local_workers);
  state.waiting.set_generation(generation);
  // The hosts that opened while the job was still small never relay. The later ones are enough.
  state.waiting.set_relay(std::ssize(hosts_) > FrameSender::kDirectHosts &&
                          has_spare_ports(spec.network.ports));
  const RoleRanks role = spec.connect.via == Via::node ? role_ranks(spec.hosts, host) : RoleRanks{};
  for (const int rank : ranks) {
    const int id = forecast.workers[rank];
    if (id >= std::ssize(workers_)) workers_.resize(id + 1);
    workers_[id] = {.host = host,
                    .label = rank,
                    .rank = rank,
                    .local_rank = placement.slots[rank].local_rank,
                    .running = true};
    if (!rank_of(id)) unranked_.insert(id);
    state.writers.insert(id);
    pb::Start::Worker& worker = *state.waiting.add_workers();
    worker.set_id(id);
    worker.set_local_rank(placement.slots[rank].local_rank);
    worker.set_takes_input(id == kReadingWorker && context_.input.is_open());
    worker.set_input_is_terminal(worker.takes_input() && Input::is_terminal());
    Environment variables = rank_variables(placement, rank, spec.sets_torch_env());
    if (spec.connect.via == Via::node && spec.sets_torch_env()) {
      variables["ROLE_RANK"] = cat(role.first + placement.slots[rank].local_rank);
      variables["ROLE_WORLD_SIZE"] = cat(role.size);
    }
    variables["HVDRUN_JOB_ID"] = context_.recorder.record().id;
    variables["HVDRUN_ATTEMPT"] = cat(context_.recorder.record().attempt);
    add_variables(variables, *worker.mutable_variables());
    log_progress(cat("starting ", placement.describe(rank), ": ", shell_join(spec.command)));
  }
  label_workers();
  start_waiting(host);
}

void WorkerGroup::start_waiting(int host) {
  if (!hosts_.contains(host) || routes_.variables(host) == nullptr) return;
  OpenHost& state = hosts_.at(host);
  if (state.stage != Stage::open || state.waiting.workers().empty()) return;
  pb::Command command;
  pb::Start& start = *command.mutable_start() = std::exchange(state.waiting, {});
  start.set_call(function_.has_value());
  start.set_bind(context_.spec.bind);
  start.set_report_versions(context_.versions.ask(context_.spec, pool_.address(host)));
  Environment defaults = *routes_.variables(host);
  // The runtime then gives up on a peer's host when the launcher does.
  defaults["HOROVOD_GLOO_TIMEOUT_SECONDS"] = cat(context_.spec.failure_timeout);
  if (context_.spec.sets_torch_env()) add_torchrun_variables(start, defaults);
  add_variables(defaults, *start.mutable_defaults());
  pool_.send(host, command);
  if (start.workers(0).takes_input() && wants_input()) context_.input.peek(input_reader());
}

void WorkerGroup::add_torchrun_variables(pb::Start& start, Environment& defaults) const {
  defaults["TORCHELASTIC_RUN_ID"] = context_.recorder.record().id;
  defaults["TORCHELASTIC_RESTART_COUNT"] = cat(context_.restart_count);
  defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  if (!context_.spec.is_like_torchrun()) return;
  // As under torchrun, these replace inherited ones, which may name the port of the endpoint.
  const Environment master{*defaults.find("MASTER_ADDR"), *defaults.find("MASTER_PORT")};
  for (pb::Start::Worker& worker : *start.mutable_workers())
    add_variables(master, *worker.mutable_variables());
}

// The request of horovod.run goes first, a chunk at a time, so that its size costs no memory.
void WorkerGroup::on_sent(int host) {
  const auto found = hosts_.find(host);
  if (found == hosts_.end() || found->second.stage != Stage::receiving_request) return;
  OpenHost& state = found->second;
  pb::Command command;
  if (function_) command.set_call_request(function_->request_chunk(state.request_sent));
  if (command.call_request().empty()) {
    state.stage = Stage::open;
    return start_waiting(host);
  }
  state.request_sent += command.call_request().size();
  pool_.send(host, command);
}

void WorkerGroup::signal(int worker, int signal) {
  const int host = host_of(worker);
  if (!hosts_.contains(host)) return;
  if (hosts_.at(host).stage != Stage::receiving_request && routes_.variables(host) != nullptr) {
    pb::Command command;
    command.mutable_signal()->set_worker(worker);
    command.mutable_signal()->set_number(signal);
    return pool_.send(host, command);
  }
  // The worker has not started, so a signal that would end it cancels its start.
  auto& waiting = *hosts_.at(host).waiting.mutable_workers();
  const auto entry = std::ranges::find(waiting, worker, &pb::Start::Worker::id);
  if (entry == waiting.end() || signal == SIGUSR1 || signal == SIGUSR2) return;
  waiting.erase(entry);
  scope_.post([this, worker, signal] { note_exit(worker, {.signal = signal}, false); });
}

void WorkerGroup::publish_results() const {
  if (function_ && context_.spec.resizes_in_place()) function_->publish(ranks_);
}

Input::Reader WorkerGroup::input_reader() {
  const int host = host_of(kReadingWorker);
  return {.on_chunk =
              [this, host](const std::string& bytes) {
                pb::Command command;
                command.set_input(bytes);
                pool_.send(host, command);
              },
          .on_offer =
              [this, host] {
                pb::Command command;
                command.mutable_offer_input();
                pool_.send(host, command);
              }};
}

bool WorkerGroup::wants_input() const {
  return context_.input.is_open() && std::ranges::any_of(workers_, &Process::running);
}

bool WorkerGroup::runs_on(int worker, int host) const {
  return worker >= 0 && worker < std::ssize(workers_) && workers_[worker].host == host;
}

bool WorkerGroup::is_plausible(int host, const pb::Event& event) const {
  if (event.has_exited()) return runs_on(event.exited().worker(), host);
  if (event.has_blocked()) return runs_on(event.blocked().worker(), host);
  if (event.has_slow_exit()) return runs_on(event.slow_exit(), host);
  if (event.has_breakpoint()) return runs_on(event.breakpoint().worker(), host);
  if (event.has_trace_reply()) {
    return std::ranges::all_of(event.trace_reply().records(),
                               [&](const auto& each) { return runs_on(each.worker(), host); });
  }
  if (event.has_input_taken() || event.has_input_wanted()) return runs_on(kReadingWorker, host);
  if (event.has_rendezvous())
    return runs_on(event.rendezvous().worker(), host) && event.rendezvous().lost_peer() >= 0;
  return std::ranges::all_of(event.sample_reply().workers(), [&](const pb::WorkerSample& sample) {
    return runs_on(sample.worker(), host);
  });
}

WorkerStream WorkerGroup::stream_of(int worker, bool is_stderr) const {
  const Process& process = workers_.at(worker);
  return {worker, process.label, is_stderr, process.local_rank,
          context_.nodes != nullptr && process.host != 0};
}

void WorkerGroup::on_event(const pb::Event& event) {
  // Input goes one chunk at a time, so a rank that does not read holds up the writer, and fills no
  // memory.
  if (event.has_input_taken() && context_.resumption.epoch == 1 &&
      context_.input.consume(event.input_taken()) && wants_input()) {
    context_.input.peek(input_reader());
  }
  if (event.has_input_wanted() && wants_input()) context_.input.read(input_reader());
  if (event.has_exited()) {
    const pb::Exited& exited = event.exited();
    if (!exited.error_file().empty()) {
      context_.output.write_error(stream_of(exited.worker(), true), exited.error_file(),
                                  exited.traceback());
    }
    note_exit(exited.worker(), {.code = exited.code(), .signal = exited.signal()},
              exited.after_oom_kill());
  }
}

void WorkerGroup::note_exit(int worker, ExitStatus status, bool after_oom_kill) {
  if (const auto rank = rank_of(worker)) {
    log_progress(cat(describe(worker), ' ', status.text()));
    context_.recorder.exited(*rank, status);
  }
  workers_[worker].running = false;
  note_end(worker);
  on_exit_(worker, status, after_oom_kill);
}

void WorkerGroup::note_end(int worker) {
  const auto host = hosts_.find(host_of(worker));
  if (--workers_[worker].open_ends > 0 || host == hosts_.end()) return;
  if (host->second.writers.erase(worker) > 0) ended_.push_back(worker);
}

pb::BatchLogPosition WorkerGroup::batch_log_position(uint64_t number) const {
  pb::BatchLogPosition position;
  position.set_number(number);
  position.set_output(context_.output.screen_offsets().output);
  position.set_errors(context_.output.screen_offsets().errors);
  return position;
}

void WorkerGroup::confirm_output() {
  is_confirming_ = !confirmations_.empty();
  if (!is_confirming_) return;
  context_.output.when_stored(scope_.guard([this, stored = std::exchange(confirmations_, {})] {
    for (const auto& [host, confirm] : stored) confirm();
    confirm_timer_.start(kConfirmPause, [this] { confirm_output(); });
  }));
}

void WorkerGroup::on_output(int host, const pb::Output& output) {
  const CallbackScope& scope = hosts_.at(host).scope;
  const Callback read_more = scope.guard([this, host, &scope, number = output.number()] {
    pool_.read_output(host);
    confirmations_[host] = scope.guard([this, host, position = batch_log_position(number)] {
      pool_.send_batch_log_position(host, position);
      pool_.confirm_output(host, position.number());
    });
    if (!is_confirming_) confirm_output();
  });
  if (output.kind() == pb::Output::CALL_RESULT) {
    // The disk may be slow, and heartbeats must go on.
    return context_.loop.in_background(
        [write = function_.value().result_writer(output.worker(), output.data()), read_more] {
          try {
            write();
            return Callback(read_more);
          } catch (const Error& error) {
            return Callback([error] { throw Error(error); });
          }
        });
  }
  const bool is_stderr = output.kind() == pb::Output::STDERR;
  context_.output.write(stream_of(output.worker(), is_stderr), output.data(), read_more);
  if (output.data().empty()) note_end(output.worker());
}

}  // namespace hvd
