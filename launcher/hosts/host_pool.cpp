#include "launcher/hosts/host_pool.h"

#include <map>
#include <ranges>

#include "agent/agent.h"
#include "common/open_files.h"
#include "common/random.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/hosts/queue_place.h"
#include "launcher/hosts/sync/sender.h"
#include "launcher/hosts/waiting.h"
#include "launcher/output/log.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"

namespace hvd {
namespace {

using std::chrono::seconds;

// Activating an environment on a busy shared file system is slow, but not this slow.
constexpr seconds kPrepareTimeout{300};
// After one host's failure, the others have this long to report theirs.
constexpr std::chrono::milliseconds kOtherFailuresWait{300};
constexpr seconds kCloseTimeout{3};

pb::Prepare::Interpreter interpreter_of(const JobSpec& spec) {
  if (spec.torchrun.module) return pb::Prepare::MODULE;
  if (spec.torchrun.no_python) return pb::Prepare::NONE;
  return spec.is_like_torchrun() ? pb::Prepare::SCRIPT : pb::Prepare::UNLESS_COMMAND;
}

}  // namespace

HostPool::HostPool(EventLoop& loop, NodeServer* nodes, HostPool* idle, SnapshotRoster* roster)
    : loop_(loop), nodes_(nodes), idle_(idle), roster_(roster) {}

HostPool::~HostPool() {
  for (const Entry& entry : hosts_) {
    if (roster_ != nullptr && entry.link) roster_->remove(*entry.link);
  }
}

void HostPool::add(int first, JobSpec spec, const pb::Prepare& extras) {
  const int end = first + static_cast<int>(spec.hosts.size());
  const Via via = spec.connect.via;
  const bool oversubscribed = may_be_oversubscribed(spec);
  const auto group = std::make_shared<const Group>(
      Group{.first = first,
            .spec = std::move(spec),
            .type = connector_type(via),
            .extras = extras,
            .forwarded = forwarded_variables(current_environment(), via),
            .oversubscribed = oversubscribed});
  while (size() < end) hosts_.emplace_back(loop_);
  const bool is_first = connected_ + logins_ == 0;
  std::vector<int> missing;
  for (int host = first; host < end; ++host) {
    Entry& entry = hosts_[host];
    entry.timer.cancel();
    entry.login = {};
    entry.group = group;
    entry.index = host - first;
    entry.errors.clear();
    entry.prepared = entry.is_gone = false;
    set_pending(host, true);
    if (!take_idle_agent(host)) missing.push_back(host);
  }
  if (missing.empty()) return;
  if (!group->type.one_per_host && std::ssize(missing) < end - first) {
    return add_singly(missing, *group);
  }
  if (!group->type.one_per_host) missing.resize(1);
  // The first login begins at once, so that the caller gets the errors that no host could get past,
  // such as bad credentials.
  if (is_first) {
    LoginTurn& turn = hosts_[missing.front()].turn;
    try {
      turn.take(LoginPurpose::launch);
      begin_login(missing.front());
    } catch (const Error&) {
      turn.end();
      throw;
    }
  }
  for (const int host : missing | std::views::drop(is_first ? 1 : 0)) request_login(host);
}

void HostPool::request_login(int host) {
  hosts_[host].turn.request(LoginPurpose::launch, [this, host] {
    try {
      begin_login(host);
    } catch (const Error& error) {
      fail(host, {error.what()});
    }
  });
}

void HostPool::begin_login(int host) {
  LoginTurn& turn = hosts_[host].turn;
  const Group& group = *hosts_[host].group;
  const int group_size = static_cast<int>(group.spec.hosts.size());
  const int count = group.type.one_per_host ? 1 : group_size;
  if (is_released_ || (resumption_ && awaits_former_agents(host, count, seconds(0)))) {
    return turn.end();
  }
  if (host == group.first) {
    const int total = connected_ + logins_ + group_size;
    need_open_files(uint64_t{1} * group.type.files_per_host * total,
                    "on the launcher's machine for " + counted(total, "host"));
  }
  const int first = group.first;
  const std::shared_ptr<Connector> connector = group.type.create(
      {.loop = loop_,
       .spec = group.spec,
       .host = host - first,
       .check_only = group.extras.inspect(),
       .outlives_launcher = resumption_ && resumption_->orphan_timeout > 0,
       .nodes = nodes_,
       .queue = queue_,
       .has_precedence = has_precedence(group),
       .turn = &turn,
       .on_connected = [this, first](
                           int index,
                           AgentSocket agent) { on_connected(first + index, std::move(agent)); },
       .on_failed = [this, first](int index,
                                  const HostError& error) { fail(first + index, error); }});
  for (int each = host; each < host + count; ++each) {
    hosts_[each].login = {hosts_[each].group, connector, each - first};
    hosts_[each].logging_in = true;
  }
  logins_ += count;
}

void HostPool::end_login(int host, LoginResult result) {
  hosts_[host].turn.end(result);
  if (std::exchange(hosts_[host].logging_in, false)) --logins_;
}

void HostPool::on_connected(int host, AgentSocket agent) {
  log_progress(cat("reached ", address(host).name));
  end_login(host, LoginResult::succeeded);
  Entry& entry = hosts_[host];
  try {
    make_link(host, std::move(agent.socket));
  } catch (const LimitReached& error) {
    return fail(host, {error.what(), "raise it on the launcher's machine"});
  }
  entry.local = agent.local;
  entry.session = {.name = random_hex(12), .token = random_hex(16)};
  if (resumption_) resumption_->on_agents_changed();
  if (agent.launch_error) add_error(host, *agent.launch_error, kLauncherStatus);
  send_prepare(host);
}

void HostPool::send_prepare(int host) {
  Entry& entry = hosts_[host];
  pb::Command command = prepare_command(host);
  if (entry.group->spec.sync && !entry.local && !entry.group->extras.inspect()) {
    begin_sync(host, *command.mutable_prepare()->mutable_sync());
  }
  entry.has_batch_log = command.prepare().has_batch_log();
  send(host, command);
  await_prepared(host);
}

void HostPool::begin_sync(int host, pb::Sync& request) {
  if (!sync_) {
    sync_ = std::make_unique<SyncSender>(
        loop_, hosts_[host].group->spec.workdir,
        SyncSender::Handlers{.send = std::bind_front(&HostPool::send, this),
                             .fail = std::bind_front(&HostPool::fail, this),
                             .may_draw = [this] { return !has_started_workers_; }});
  }
  request.set_marker(sync_->begin(host, address(host).name));
  request.set_keeps_changes(former_ranks(address(host)).has_value());
}

// A copy may take any time.
void HostPool::on_sync_event(int host, const pb::SyncEvent& event) {
  if (!sync_ || !sync_->is_active(host)) return;
  event.has_finished() ? await_prepared(host) : hosts_[host].timer.cancel();
  sync_->on_event(host, event);
}

void HostPool::await_prepared(int host) {
  Entry& entry = hosts_[host];
  entry.timer.start(
      kPrepareTimeout + std::chrono::duration<double>(entry.group->spec.connect.start_timeout),
      [this, host] { fail(host, {"its agent is stuck getting ready", "check its file systems"}); });
}

AgentLink::Handlers HostPool::link_handlers(int host) {
  return {
      .on_event = [this, host](const pb::Event& event) { on_event(host, event); },
      .on_output = [this, host](const pb::Output& output) { listener_->on_output(host, output); },
      .on_sent =
          [this, host] {
            if (listener_ != nullptr) listener_->on_sent(host);
          },
      .on_lost = [this, host](const std::string& why) { on_link_lost(host, why); },
      .on_interrupted = std::bind_front(&HostPool::on_interrupted, this, host),
      .on_restored = [this, host] { reconnector_->restored(host); }};
}

void HostPool::make_link(int host, Fd socket) {
  Entry& entry = hosts_[host];
  entry.link = std::make_unique<AgentLink>(loop_, std::move(socket),
                                           entry.group->spec.failure_timeout, link_handlers(host));
  ++connected_;
}

pb::Command HostPool::prepare_command(int host) const {
  const Group& group = *hosts_[host].group;
  const JobSpec& spec = group.spec;
  pb::Command command;
  pb::Prepare& prepare = *command.mutable_prepare() = group.extras;
  prepare.mutable_command()->Assign(spec.command.begin(), spec.command.end());
  prepare.set_interpreter(interpreter_of(spec));
  prepare.set_inject(spec.inject);
  prepare.set_virtual_local_rank(spec.torchrun.virtual_local_rank);
  prepare.set_directory(spec.workdir);
  prepare.set_directory_required(spec.workdir_required);
  add_variables(job_variables(spec, address(host)), *prepare.mutable_explicit_());
  if (!is_local(host)) {
    Environment variables = group.forwarded;
    if (!address(host).user.empty()) variables.erase("HOME");
    add_variables(variables, *prepare.mutable_inherited());
  }
  prepare.set_conda(spec.software.conda);
  prepare.set_venv(spec.software.venv);
  prepare.set_failure_timeout(spec.failure_timeout);
  prepare.set_grace_period(spec.grace_period);
  prepare.set_ignored_signals(signals_ignored_at_start());
  prepare.set_count_gpus(spec.bind || spec.burn_in.enabled ||
                         needs_gpu_count(address(host), group.oversubscribed));
  const auto& [interfaces, ports] = spec.network;
  prepare.mutable_interfaces()->Assign(interfaces.begin(), interfaces.end());
  if (spec.hosts.size() > 1 || (spec.elastic.wanted() && !interfaces.empty())) {
    prepare.set_listen(true);
  }
  prepare.set_first_port(ports.first);
  prepare.set_last_port(ports.last);
  prepare.set_survives_failures(spec.resizes_in_place());
  prepare.set_warm_start(spec.warm_start && spec.may_start_more_workers());
  if (resumption_) add_session(host, prepare);
  // An agent that was taken over from another launcher has no connector.
  if (const auto& connector = hosts_[host].login.connector) connector->amend(prepare);
  return command;
}

void HostPool::probe(int host, const std::vector<int>& targets,
                     std::function<void(const pb::Probed&)> done) {
  if (!connected(host)) return;
  pb::Command command;
  for (const int target : targets) {
    *command.mutable_probe()->add_targets() = report(target).listener();
  }
  send(host, command);
  hosts_[host].on_probed = std::move(done);
  set_pending(host, true);
}

void HostPool::on_event(int host, const pb::Event& event) {
  Entry& entry = hosts_[host];
  if (entry.held) {
    entry.held->push_back(event);
    return set_pending(host, false);
  }
  if (event.has_failed()) return on_link_lost(host, event.failed());
  if (event.has_progress()) return log_progress(cat(address(host).name, ": ", event.progress()));
  if (event.has_snapshots()) return on_snapshot_event(host, event);
  if (event.has_sync()) return on_sync_event(host, event.sync());
  if (event.has_burn_in()) {
    return burn_in_ == nullptr ? void() : burn_in_->on_event(host, event.burn_in());
  }
  // The workers of the last attempt may still have been talked of.
  if (!entry.prepared && !event.has_prepared() && !event.has_signalled()) return;
  if (event.has_prepared()) {
    entry.timer.cancel();
    entry.prepared = true;
    entry.report = event.prepared();
    for (const pb::Problem& problem : entry.report.problems()) {
      add_error(host, {problem.text(), problem.fix()}, problem.status());
    }
    set_pending(host, false);
  }
  if (event.has_probed() && entry.on_probed) {
    set_pending(host, false);
    std::exchange(entry.on_probed, nullptr)(event.probed());
  }
  if (listener_ != nullptr) return listener_->on_event(host, event);
  // An idle agent that drains is not worth keeping.
  if (event.has_signalled() && (event.signalled() != kDrainSignal || !kept_.empty())) {
    on_link_lost(host, "its agent got " + signal_name(event.signalled()));
  }
}

void HostPool::on_snapshot_event(int host, const pb::Event& event) {
  if (roster_ == nullptr) return listener_ == nullptr ? void() : listener_->on_event(host, event);
  Entry& entry = hosts_[host];
  roster_->on_event(*entry.link, address(host).name, event.snapshots());
  if (entry.is_dismissed && !roster_->is_flushing(*entry.link)) hang_up(host);
}

bool HostPool::flush_snapshots(int host) {
  return roster_ != nullptr && connected(host) && roster_->flush(*hosts_[host].link);
}

void HostPool::on_link_lost(int host, const std::string& why) {
  const std::string said = last_error(host);
  fail(host, {cat(listener_ == nullptr ? "lost its agent: " : "", why,
                  said.empty() ? "" : cat(" (", said, ')'))});
}

void HostPool::fail(int host, const HostError& error) {
  Entry& entry = hosts_[host];
  hang_up(host);
  end_login(host, LoginResult::other);
  if (listener_ == nullptr) return add_error(host, error, kLauncherStatus);
  // An elastic job goes on, so the connector's process must not linger. The connector may be the
  // caller, so it is destroyed later.
  if (entry.group->spec.elastic.wanted()) {
    entry.timer.start(seconds(0), [&entry] { entry.login.connector.reset(); });
  }
  listener_->on_lost(host, error);
}

void HostPool::add_error(int host, HostError error, int status) {
  error.status = status;
  hosts_[host].errors.push_back(std::move(error));
  if (first_status_ == 0) first_status_ = status;
}

void HostPool::set_pending(int host, bool pending) {
  if (std::exchange(hosts_[host].pending, pending) != pending) pending_ += pending ? 1 : -1;
}

void HostPool::wait(bool until_failure) {
  Reminder reminder(loop_, [this] { show_pending(); });
  loop_.run_until([&] {
    const bool has_lost_place = queue_ != nullptr && !queue_->lost.empty();
    return pending_ == 0 || (until_failure && first_status_ != 0) || has_lost_place;
  });
}

void HostPool::wait_or_throw() {
  wait(true);
  if (first_status_ == 0) return;
  run_at_most(loop_, kOtherFailuresWait, [this] { return pending_ == 0; });
  throw LaunchError(
      {.status = first_status_, .report = join(describe_errors(0, size(), true), "\n  ")});
}

void HostPool::show_pending() {
  if ((queue_ != nullptr && queue_->is_waiting) || (sync_ && sync_->is_copying())) return;
  std::vector<std::string> names;
  std::string said;
  for (int host = 0; host < size(); ++host) {
    if (!hosts_[host].pending) continue;
    names.push_back(address(host).name);
    if (said.empty() && !connected(host)) said = last_error(host);
  }
  log_notice(cat("waiting for ", some_of(names), said.empty() ? "" : cat(" (", said, ')')));
}

std::string HostPool::last_error(int host) const {
  const Login& login = hosts_[host].login;
  return login.connector ? login.connector->last_error(login.index) : "";
}

const Host& HostPool::address(int host) const {
  return hosts_[host].group->spec.hosts[hosts_[host].index];
}

std::vector<int> HostPool::unusable_hosts() const {
  std::vector<int> hosts;
  for (int host = 0; host < size(); ++host) {
    if (!connected(host) && !errors(host).empty()) hosts.push_back(host);
  }
  return hosts;
}

bool HostPool::lacks_only_slots() const {
  const std::vector<int> hosts = unusable_hosts();
  return !hosts.empty() &&
         std::ranges::all_of(hosts, [this](int host) { return errors(host).back().is_busy; });
}

void HostPool::log_warnings(int first, int count) const {
  for (const std::string& line : describe_errors(first, count, false)) log_warning(line);
}

// Returns one line for each distinct error, with the hosts that have it.
std::vector<std::string> HostPool::describe_errors(int first, int count, bool fatal) const {
  std::vector<std::string> lines;
  std::map<std::string, std::vector<std::string>> hosts_with;
  for (int host = first; host < first + count; ++host) {
    for (const HostError& error : errors(host)) {
      if ((error.status != 0) != fatal) continue;
      const std::string text = error.message();
      if (!hosts_with.contains(text)) lines.push_back(text);
      hosts_with[text].push_back(address(host).name);
    }
  }
  for (std::string& line : lines) line = cat(some_of(hosts_with[line]), ": ", line);
  return lines;
}

std::vector<int> HostPool::gpus() const {
  std::vector<int> counts(size());
  for (int host = 0; host < size(); ++host) counts[host] = report(host).gpus();
  return counts;
}

void HostPool::send(int host, const pb::Command& command, const SharedCommand& shared) {
  if (!connected(host) || is_released_) return;
  AgentLink& link = *hosts_[host].link;
  if (command.has_start() && resumption_ && resumption_->orphan_timeout > 0) link.make_resumable();
  if (command.has_start()) {
    has_started_workers_ = true;
    const std::pair key(address(host).name, address(host).port);
    if (idle_ != nullptr) idle_->former_hosts_[key] = command.start().workers_size();
  }
  link.send(command, shared);
}

void HostPool::read_output(int host) {
  if (connected(host)) hosts_[host].link->read_output();
}

void HostPool::hang_up(int host) {
  if (std::unique_ptr<AgentLink> link = std::move(hosts_[host].link)) {
    --connected_;
    hosts_[host].is_dismissed = false;
    if (roster_ != nullptr) roster_->remove(*link);
    if (resumption_) close_resumable(host, std::move(link));
    if (burn_in_ != nullptr) burn_in_->on_gone(host);
  }
  if (sync_) sync_->cancel(host);
  hosts_[host].timer.cancel();
  set_pending(host, false);
}

void HostPool::dismiss_all() {
  kept_.clear();
  for (int host = 0; host < size(); ++host) {
    if (hosts_[host].is_dismissed) continue;
    hosts_[host].is_dismissed = flush_snapshots(host);
    if (!hosts_[host].is_dismissed) hang_up(host);
  }
}

void HostPool::close() {
  kept_.clear();
  for (int host = 0; host < size(); ++host) hang_up(host);
  std::vector<const Connector*> busy;
  for (Entry& entry : hosts_) {
    std::shared_ptr<Connector>& connector = entry.login.connector;
    entry.turn.end();
    if (!entry.prepared) connector.reset();
    // A connector lives on while the idle pool has one of its agents.
    if (connector &&
        !(idle_ != nullptr && idle_->connected_ > 0 && !entry.group->type.one_per_host)) {
      busy.push_back(connector.get());
    }
  }
  run_at_most(loop_, kCloseTimeout, [this, &busy] {
    while (!busy.empty() && busy.back()->idle()) busy.pop_back();
    return busy.empty() && std::ranges::none_of(closing_, &Closing::is_awaited);
  });
}

}  // namespace hvd
