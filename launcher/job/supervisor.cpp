#include "launcher/job/supervisor.h"

#include <csignal>

#include "common/random.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/log.h"
#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// It gets the launcher's standard input. It is the first rank 0.
constexpr int kReadingWorker = 0;

// A narrow range may be just enough for the ranks, and we cannot know how many names, containers
// or jobs share a machine's ports.
bool has_spare_ports(const PortRange& ports) {
  constexpr int kPlenty = 1000;
  return ports.first == 0 || ports.last - ports.first + 1 >= kPlenty;
}

}  // namespace

Supervisor::Supervisor(const JobContext& around, HostPool& pool, std::optional<RunFunction> call)
    : loop_(around.loop),
      spec_(around.spec),
      recorder_(around.recorder),
      output_(around.output),
      pool_(pool),
      sender_(pool),
      function_(std::move(call)),
      input_(around.input),
      impatience_(loop_),
      secret_(random_bytes(frames::kSecretBytes)) {
  pool_.listen(*this);
}

Supervisor::~Supervisor() {
  input_.cancel();
}

std::chrono::duration<double> Supervisor::now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

void Supervisor::stop_waiting_soon() {
  impatience_.start(std::chrono::seconds(3), [this] { impatient_ = true; });
}

void Supervisor::request_status(StatusCollector::StatusCallback callback) {
  status_collector_ ? status_collector_->request_status(std::move(callback))
                    : callback(std::nullopt);
}

void Supervisor::await_workers() {
  loop_.run_until(
      [this] { return over() && !(status_collector_ && status_collector_->is_reporting()); });
}

void Supervisor::conclude(bool interrupted) {
  input_.cancel();
  for (int host = 0; host < std::ssize(hosts_); ++host) finish_host(host);
  if (interrupted) stop_waiting_soon();
  loop_.run_until([this] { return open_hosts_ == 0 || impatient_; });
  pool_.close();
  if (status_collector_) status_collector_->close();
}

void Supervisor::open_host(int host) {
  if (host >= std::ssize(hosts_)) hosts_.resize(host + 1);
  hosts_[host] = {.stage = Stage::receiving_call};
  ++open_hosts_;
  on_sent(host);
  pool_.read_output(host);
}

void Supervisor::set_defaults(int host, Environment defaults) {
  // So that the runtime gives up on a peer's host when the launcher does.
  defaults["HOROVOD_GLOO_TIMEOUT_SECONDS"] = cat(spec_.failure_timeout);
  hosts_[host].defaults = std::move(defaults);
  send_start(host);
}

void Supervisor::finish_host(int host) {
  Stage& stage = hosts_[host].stage;
  if (stage == Stage::closed || std::exchange(stage, Stage::finishing) == Stage::finishing) return;
  pb::Command command;
  command.mutable_finish();
  pool_.send(host, command);
}

void Supervisor::close_host(int host) {
  if (host >= std::ssize(hosts_) || hosts_[host].stage == Stage::closed) return;
  hosts_[host] = {};
  --open_hosts_;
  sender_.forget(host);
  if (status_collector_) status_collector_->host_lost(host);
}

void Supervisor::set_ranks(const Placement& placement, std::vector<int> workers) {
  unranked_.insert(ranks_.begin(), ranks_.end());
  ranks_ = std::move(workers);
  // A job that goes on without them will not blame them.
  for (const int worker : std::exchange(ended_, {})) output_.forget(worker);
  started_.resize(std::max<size_t>(started_.size(), std::ranges::max(ranks_) + 1));
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    started_[ranks_[rank]].label = started_[ranks_[rank]].rank = rank;
  }
  label_workers();
  if (status_collector_) status_collector_->close();
  status_collector_.emplace(loop_, pool_, placement, recorder_);
}

// A worker that is about to join or to leave keeps its number, unless one that runs has that too.
void Supervisor::label_workers() {
  std::erase_if(unranked_, [this](int id) { return !started_[id].running || rank_of(id); });
  const int size = static_cast<int>(ranks_.size());
  std::set<int> taken;
  std::vector<int> clashing;
  for (const int id : unranked_) {
    const int label = started_[id].label;
    const bool is_members = label < size && started_[ranks_[label]].running;
    if (is_members || !taken.insert(label).second) clashing.push_back(id);
  }
  int next = size;
  for (const int id : clashing) {
    while (taken.contains(next)) ++next;
    started_[id].label = next++;
  }
}

std::optional<int> Supervisor::rank_of(int worker) const {
  const int rank = started_.at(worker).rank;
  return rank < std::ssize(ranks_) && ranks_[rank] == worker ? std::optional(rank) : std::nullopt;
}

void Supervisor::start_workers(const Placement& placement, std::span<const int> ranks,
                               const std::vector<int>& workers, int sharers) {
  const int host = placement.slots[ranks[0]].host;
  pb::Start& start = hosts_[host].waiting;
  start.set_max_local_workers(sharers);
  // The hosts that opened while the job was still small never relay. The later ones are enough.
  start.set_relay(open_hosts_ > FrameSender::kDirectHosts && has_spare_ports(spec_.network.ports));
  for (const int rank : ranks) {
    const int id = workers[rank];
    if (id >= std::ssize(started_)) started_.resize(id + 1);
    started_[id] = {.host = host, .label = rank, .rank = rank, .running = true};
    if (!rank_of(id)) unranked_.insert(id);
    hosts_[host].writers.insert(id);
    pb::Start::Worker& worker = *start.add_workers();
    worker.set_id(id);
    worker.set_local_rank(placement.slots[rank].local_rank);
    worker.set_takes_input(id == kReadingWorker && input_.is_open());
    Environment variables = rank_variables(placement, rank, spec_.sets_torch_env());
    variables["HVDRUN_JOB_ID"] = recorder_.record().id;
    variables["HVDRUN_ATTEMPT"] = cat(recorder_.record().attempt);
    add_variables(variables, *worker.mutable_variables());
    log_progress(cat("starting ", placement.describe(rank), ": ", shell_join(spec_.command)));
  }
  label_workers();
  send_start(host);
}

void Supervisor::send_start(int host) {
  HostState& state = hosts_[host];
  if (state.stage != Stage::open || !state.defaults || state.waiting.workers().empty()) return;
  pb::Command command;
  pb::Start& start = *command.mutable_start() = std::exchange(state.waiting, {});
  start.set_call(function_.has_value());
  start.set_bind(spec_.bind);
  add_variables(*state.defaults, *start.mutable_defaults());
  const bool reads = start.workers(0).takes_input();
  pool_.send(host, command);
  if (reads) pass_input();
}

Input::Reader Supervisor::input_reader() {
  const int host = started_[kReadingWorker].host;
  return {.on_piece =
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

// One piece at a time, so that a rank that does not read holds up the writer and fills no memory.
void Supervisor::pass_input() {
  if (input_.is_open() && !over()) input_.peek(input_reader());
}

// A call's request goes first, a piece at a time, so that its size costs no memory.
void Supervisor::on_sent(int host) {
  if (host >= std::ssize(hosts_) || hosts_[host].stage != Stage::receiving_call) return;
  HostState& state = hosts_[host];
  pb::Command command;
  if (function_) command.set_call_request(function_->request_piece(state.request_sent));
  if (command.call_request().empty()) {
    state.stage = Stage::open;
    return send_start(host);
  }
  state.request_sent += command.call_request().size();
  pool_.send(host, command);
}

void Supervisor::signal_worker(int worker, int signal) {
  const int host = started_[worker].host;
  if (hosts_[host].stage == Stage::receiving_call || !hosts_[host].defaults) {
    auto& waiting = *hosts_[host].waiting.mutable_workers();
    const auto entry = std::ranges::find(waiting, worker, &pb::Start::Worker::id);
    if (entry == waiting.end() || signal == SIGUSR1 || signal == SIGUSR2) return;
    waiting.erase(entry);
    return loop_.post(
        while_alive([this, worker, signal] { note_exit(worker, {.signal = signal}, false); }));
  }
  pb::Command command;
  command.mutable_signal()->set_worker(worker);
  command.mutable_signal()->set_number(signal);
  pool_.send(host, command);
}

void Supervisor::on_event(int host, const pb::Event& event) {
  if (status_collector_) status_collector_->on_host_event(host);
  sender_.on_event(host, event);
  if (event.has_rendezvous()) {
    if (event.rendezvous().has_stalled()) status_collector_->stalled();
    on_rendezvous(event.rendezvous());
  }
  if (event.has_input_taken() && input_.consume(event.input_taken())) pass_input();
  if (event.has_input_wanted() && !over()) input_.read(input_reader());
  if (event.has_sample_reply()) note_samples(host, event.sample_reply());
  if (event.has_signalled()) on_agent_signalled(host, event.signalled());
  if (event.has_exited()) {
    const pb::Exited& exited = event.exited();
    note_exit(exited.worker(), {exited.code(), exited.signal()}, exited.after_oom_kill());
  }
}

void Supervisor::note_exit(int worker, ExitStatus status, bool after_oom_kill) {
  if (const auto rank = rank_of(worker)) {
    log_progress(
        cat("rank ", *rank, " on ", recorder_.record().ranks.at(*rank).host, ' ', status.text()));
    recorder_.exited(*rank, status);
  }
  started_.at(worker).running = false;
  note_end(worker);
  on_exit(worker, status, after_oom_kill);
}

void Supervisor::note_end(int worker) {
  Started& started = started_.at(worker);
  if (--started.open_ends == 0 && hosts_[started.host].writers.erase(worker) > 0) {
    ended_.push_back(worker);
  }
}

// Agents know workers, and the status_collector knows ranks.
void Supervisor::note_samples(int host, const pb::SampleReply& answer) {
  pb::SampleReply by_rank;
  by_rank.set_round(answer.round());
  for (const pb::WorkerSample& seen : answer.workers()) {
    if (const auto rank = rank_of(seen.worker())) (*by_rank.add_workers() = seen).set_worker(*rank);
  }
  status_collector_->on_samples(host, by_rank);
}

void Supervisor::on_output(int host, const pb::Output& output) {
  if (output.kind() == pb::Output::END) {
    pool_.hang_up(host);
    close_host(host);
    return on_finished(host);
  }
  // By then, the host may have been lost and reached again.
  const Callback read_more = while_alive([this, host, link = pool_.link_number(host)] {
    if (pool_.link_number(host) == link) pool_.read_output(host);
  });
  if (output.kind() == pb::Output::CALL_RESULT) {
    // Its disk may be slow, and heartbeats must go on.
    return loop_.in_background(
        [write = function_.value().result_writer(output.worker(), output.data()), read_more] {
          try {
            write();
            return Callback(read_more);
          } catch (const Error& error) {
            return Callback([error] { throw Error(error); });
          }
        });
  }
  const Started& worker = started_.at(output.worker());
  output_.write({output.worker(), worker.label, output.kind() == pb::Output::STDERR}, output.data(),
                read_more);
  if (output.data().empty()) note_end(output.worker());
}

void Supervisor::on_lost(int host, const std::string& /*why*/) {
  if (host >= std::ssize(hosts_)) return;
  for (const int id : hosts_[host].writers) {
    Started& worker = started_[id];
    worker.running = false;
    ended_.push_back(id);
    for (const bool is_stderr : {false, true}) {
      output_.write({id, worker.label, is_stderr}, "", [] {});
    }
    if (const auto rank = rank_of(id)) recorder_.lost(*rank);
  }
  close_host(host);
}

frames::Assignment Supervisor::assignment(const Placement& placement, uint64_t generation) const {
  frames::Assignment assignment{.generation = generation,
                                .secret = secret_,
                                .interfaces = spec_.network.interfaces,
                                .first_port = spec_.network.ports.first,
                                .last_port = spec_.network.ports.last};
  // Ranks hear only of hosts that have one.
  std::map<int, int> index_of;
  for (const RankSlot& slot : placement.slots) {
    const auto [entry, is_new] = index_of.try_emplace(slot.host, index_of.size());
    if (is_new) assignment.host_names.push_back(placement.host_names[slot.host]);
    assignment.host_of_rank.push_back(entry->second);
  }
  return assignment;
}

void Supervisor::note_warning(const std::string& text) {
  log_warning(text);
  recorder_.note("warning", text);
}

std::string Supervisor::evidence(int worker, const std::string& description) const {
  const std::vector<std::string> lines = output_.last_errors(worker);
  if (lines.empty()) return "";
  return cat("the standard error of ", description, " ends with:\n  | ", join(lines, "\n  | "));
}

Callback Supervisor::while_alive(Callback callback) const {
  return [alive = std::weak_ptr(alive_), callback = std::move(callback)] {
    if (!alive.expired()) callback();
  };
}

}  // namespace hvd
