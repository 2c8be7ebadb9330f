#include "launcher/node/node_proxy.h"

#include <algorithm>

#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/node/command_filter.h"
#include "launcher/output/log.h"
#include "proto/variables.h"

namespace hvd {
namespace {

constexpr size_t kMaxBacklog = 8;
constexpr int kAgent = 0;  // The pool's one host.

}  // namespace

NodeProxy::NodeProxy(EventLoop& loop, const JobSpec& spec, WorkerOutput& output, Fd launcher,
                     std::function<void(int)> on_signal)
    : loop_(loop),
      spec_(spec),
      output_(output),
      on_signal_(std::move(on_signal)),
      pool_(loop),
      link_(loop, std::move(launcher),
            {.on_command = std::bind_front(&NodeProxy::on_command, this),
             .on_output_sent = [this] { read_output(); },
             .on_lost = [this] { abandon(); }}),
      breakpoints_(loop, pool_, "",
                   {.rank_of = [this](int worker) { return streams_[worker].rank; },
                    .has_input = [] { return true; },
                    .on_hold = [](bool /*is_held*/) {},
                    .announce = log_notice}),
      deadline_(loop),
      scope_(loop) {
  pool_.listen(*this);
}

void NodeProxy::run() {
  loop_.run_until([this] { return is_abandoned_ && !has_agent_; });
  pool_.close();
}

void NodeProxy::on_command(const pb::Command& command) {
  if (is_abandoned_) return;
  try {
    if (command.has_prepare() && !has_started() && (pool_.size() == 0 || pool_.connected(kAgent))) {
      return prepare(command.prepare());
    }
    if (pool_.size() == 0 || (command.has_start() && has_started())) {
      fail(ErrorKind::system, "the launcher's commands are out of order");
    }
    const pb::Command allowed = filter_command(command, spec_);
    if (allowed.has_start()) note_start(allowed.start());
    const bool is_term = allowed.signal().number() == SIGTERM;
    if (is_term && running_.contains(allowed.signal().worker()))
      terminated_.insert(allowed.signal().worker());
    pool_.send(kAgent, allowed);
  } catch (const Error& error) {
    failure_ = error.what();
    abandon();
  }
}

void NodeProxy::prepare(const pb::Prepare& request) {
  if (request.failure_timeout() >= kMinTimeout)
    link_.set_timeout(std::min(request.failure_timeout(), 86400.0));
  pb::Prepare extras;
  extras.set_listen(request.listen());
  has_agent_ ? pool_.prepare_again(kAgent, extras) : pool_.add(kAgent, spec_, extras);
  has_agent_ = true;
}

void NodeProxy::note_start(const pb::Start& start) {
  output_.begin_attempt(start.workers_size());
  for (const pb::Start::Worker& worker : start.workers()) {
    const auto rank = parse_integer(value_of(with_variables(worker.variables()), "HOROVOD_RANK"));
    streams_[worker.id()] = {
        .worker = worker.id(),
        .rank = static_cast<int>(std::min<int64_t>(rank.value_or(0), kMaxRanks)),
        .local_rank = worker.local_rank()};
    running_.insert(worker.id());
  }
}

void NodeProxy::on_event(int /*host*/, const pb::Event& event) {
  if (event.has_signalled()) return on_signal_(event.signalled());
  pb::Event upward = event;
  if (event.has_prepared()) {
    upward.mutable_prepared()->clear_program();
    upward.mutable_prepared()->clear_directory();
    wants_output_ = true;
    read_output();
  }
  if (event.has_breakpoint()) {
    breakpoints_.on_event(kAgent, event.breakpoint());
    // The launcher only holds the time-outs, from the stop's first event until its last.
    const pb::Breakpoint& stop = event.breakpoint();
    if (stop.state() == pb::Breakpoint::READING || !stop.text().empty()) return;
  }
  link_.send(std::move(upward));
  if (!event.has_exited()) return;
  const pb::Exited& exited = event.exited();
  if (!exited.error_file().empty())
    output_.write_error(streams_.at(exited.worker()), exited.error_file(), "");
  running_.erase(exited.worker());
  if (is_abandoned_ && running_.empty()) finish();
}

void NodeProxy::on_output(int /*host*/, const pb::Output& output) {
  if (output.kind() == pb::Output::END) {
    pb::Output end = output;
    end.set_is_reusable(output.is_reusable() && !is_retired_);
    link_.send(end);
    breakpoints_.forget(kAgent);
    streams_.clear();
    terminated_.clear();
    has_agent_ = end.is_reusable() && !is_abandoned_;
    if (!has_agent_) pool_.hang_up(kAgent);
    return;
  }
  link_.send(output);
  WorkerStream source = streams_.at(output.worker());
  source.is_stderr = output.kind() == pb::Output::STDERR;
  output_.write(source, output.data(), scope_.guard([this] {
    wants_output_ = true;
    read_output();
  }));
}

// The slower of this node's reader and the launcher puts backpressure on the workers.
void NodeProxy::read_output() {
  if (!is_abandoned_ && link_.output_backlog() >= kMaxBacklog) return;
  if (std::exchange(wants_output_, false)) pool_.read_output(kAgent);
}

void NodeProxy::on_lost(int /*host*/, const HostError& error) {
  has_agent_ = false;
  for (auto [worker, source] : streams_) {
    for (const bool is_stderr : {false, true}) {
      source.is_stderr = is_stderr;
      output_.write(source, "", [] {});
    }
  }
  pb::Event event;
  event.set_failed(error.message());
  link_.send(std::move(event));
}

void NodeProxy::abandon() {
  if (std::exchange(is_abandoned_, true) || !has_agent_) return;
  if (!has_started()) {
    has_agent_ = false;
    return;
  }
  read_output();
  if (running_.empty()) return finish();
  pb::Command command;
  command.set_abort("the launcher is gone, or this host cannot reach it");
  pool_.send(kAgent, command);
  signal_all(SIGTERM);
  deadline_.start(std::chrono::duration<double>(spec_.grace_period), [this] { finish(); });
}

void NodeProxy::retire() {
  is_retired_ = true;
  flush_snapshots();
}

// An agent that has been told this also writes what its workers save later, before their end.
void NodeProxy::flush_snapshots() {
  pb::Command command;
  command.mutable_snapshots()->set_flush(true);
  pool_.send(kAgent, command);
}

void NodeProxy::signal_all(int signal) {
  for (const int worker : running_) {
    if (signal == SIGTERM && !terminated_.insert(worker).second) continue;
    pb::Command command;
    command.mutable_signal()->set_worker(worker);
    command.mutable_signal()->set_number(signal);
    pool_.send(kAgent, command);
  }
}

// The agent kills whatever is left of its workers, and then ends their output.
void NodeProxy::finish() {
  deadline_.cancel();
  flush_snapshots();
  pb::Command command;
  command.mutable_finish();
  pool_.send(kAgent, command);
}

}  // namespace hvd
