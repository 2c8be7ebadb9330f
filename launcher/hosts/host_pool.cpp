#include "launcher/hosts/host_pool.h"

#include <map>

#include <filesystem>
#include "agent/agent.h"
#include "common/open_files.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/log.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"

namespace hvd {
namespace {

using std::chrono::seconds;

// Activating an environment on a busy shared file system is slow, but not this slow.
constexpr seconds kTimeToPrepare{300};
// After one host's problem, for the others to report theirs.
constexpr std::chrono::milliseconds kTimeForOthers{300};

// Empty unless the descriptor is a file's.
std::string file_behind(int fd) {
  std::error_code error;
  const std::filesystem::path path =
      std::filesystem::read_symlink(cat("/proc/self/fd/", fd), error);
  return std::filesystem::is_regular_file(path, error) ? path : "";
}

void describe_batch_log(const JobSpec::Output& options, pb::BatchLog& log) {
  static const std::pair files{file_behind(STDOUT_FILENO), file_behind(STDERR_FILENO)};
  log.set_output(files.first);
  log.set_errors(files.second);
  log.set_prefix(options.prefix);
  log.mutable_ranks()->Assign(options.ranks.begin(), options.ranks.end());
}

pb::Prepare request_for(const JobSpec& spec, const Host& host, pb::Prepare request) {
  request.mutable_command()->Assign(spec.command.begin(), spec.command.end());
  request.set_directory(spec.workdir);
  request.set_directory_required(spec.workdir_required);
  add_variables(job_variables(spec, host), *request.mutable_explicit_());
  request.set_conda(spec.software.conda);
  request.set_venv(spec.software.venv);
  request.set_failure_timeout(spec.failure_timeout);
  const auto& [interfaces, ports] = spec.network;
  request.mutable_interfaces()->Assign(interfaces.begin(), interfaces.end());
  if (spec.hosts.size() > 1 || (spec.elastic.wanted() && !interfaces.empty())) {
    request.set_listen(true);
  }
  request.set_first_port(ports.first);
  request.set_last_port(ports.last);
  request.set_ignored_signals(signals_ignored_at_start());
  request.set_grace_period(spec.grace_period);
  if (spec.connect.via == Via::srun && in_batch_script()) {
    describe_batch_log(spec.output, *request.mutable_batch_log());
  }
  return request;
}

// Each link has its socket twice. Beside it is ssh's standard error, or a relay's two sockets.
void need_files_for(int hosts, Via via) {
  const uint64_t each = via == Via::srun || via == Via::agent ? 4 : 3;
  need_open_files(each * hosts, "on the launcher's machine for " + counted(hosts, "host"));
}

void add_obstacle(const HostError& obstacle, pb::Prepared& report) {
  pb::Problem& problem = *report.add_problems();
  problem.set_text(obstacle.text);
  problem.set_fix(obstacle.fix);
  problem.set_status(kLauncherStatus);
}

}  // namespace

HostPool::HostPool(EventLoop& loop, const JobSpec& spec, OnProblem on_problem)
    : loop_(loop),
      spec_(spec),
      on_problem_(on_problem),
      members_(spec.hosts.size()),
      next_login_(loop),
      reminder_(loop),
      deadline_(loop) {}

std::unique_ptr<Connector> HostPool::connect(const JobSpec& spec, int first,
                                             const pb::Prepare& extras) {
  Connector::Handlers handlers;
  handlers.on_reached = [this, &spec, first, extras, oversubscribed = may_be_oversubscribed(spec),
                         portable = forwarded_variables(current_environment(), spec.connect.via)](
                            int index, Fd socket, bool local) {
    const Host& host = spec.hosts[index];
    pb::Prepare request = request_for(spec, host, extras);
    if (spec.bind || needs_gpu_count(host, oversubscribed)) request.set_count_gpus(true);
    members_[first + index].local = local;
    if (spec.connect.via == Via::srun && is_batch_node_alone(spec)) {
      // It is this machine, where even CUDA_VISIBLE_DEVICES means what it does to us.
      add_variables(current_environment(), *request.mutable_inherited());
    } else if (!local) {
      Environment variables = portable;
      if (!host.user.empty()) variables.erase("HOME");
      add_variables(variables, *request.mutable_inherited());
    }
    reached(first + index, std::move(socket), std::move(request));
  };
  handlers.on_failed = [this, first](int index, const HostError& obstacle) {
    obstruct(first + index, obstacle);
  };
  if (spec.connect.via == Via::agent) {
    return connect_to_standing_agents(loop_, spec, extras.inspect(), std::move(handlers));
  }
  const auto route = spec.connect.via == Via::srun ? connect_through_srun : connect_each;
  return route(loop_, spec, std::move(handlers));
}

void HostPool::recruit(int host, JobSpec spec, const pb::Prepare& extras) {
  if (host >= size()) members_.resize(host + 1);
  members_[host].recruit = std::make_unique<Recruit>(loop_, std::move(spec), extras);
  // The first at once, so that the caller hears of what no host could get past, such as
  // credentials.
  if (connected_ + logins_ == 0 && waiting_recruits_.empty()) return begin_login(host);
  waiting_recruits_.push_back(host);
  next_login_.start(seconds(0), [this] { begin_waiting_logins(); });
}

void HostPool::begin_login(int host) {
  Recruit& recruit = *members_[host].recruit;
  need_files_for(connected_ + logins_ + 1, recruit.spec.connect.via);
  recruit.connector = connect(recruit.spec, host, recruit.extras);
  recruit.logging_in = true;
  ++logins_;
}

void HostPool::end_login(Recruit& recruit) {
  if (!std::exchange(recruit.logging_in, false)) return;
  --logins_;
  next_login_.start(seconds(0), [this] { begin_waiting_logins(); });
}

void HostPool::begin_waiting_logins() {
  while (logins_ < kFanOut && !waiting_recruits_.empty()) {
    const int host = waiting_recruits_.front();
    waiting_recruits_.pop_front();
    try {
      begin_login(host);
    } catch (const Error& error) {
      give_up_recruit(host, error.what());
    }
  }
}

void HostPool::give_up_recruit(int host, const std::string& why) {
  hang_up(host);
  Recruit& recruit = *members_[host].recruit;
  end_login(recruit);
  // Not at once, because the connector may be our caller.
  recruit.timer.start(seconds(0), [&recruit] { recruit.connector.reset(); });
  listener_->on_lost(host, why);
}

const Host& HostPool::address(int host) const {
  return members_[host].recruit ? members_[host].recruit->spec.hosts[0] : spec_.hosts[host];
}

void HostPool::prepare(const pb::Prepare& extras) {
  need_files_for(size(), spec_.connect.via);
  for (int host = 0; host < size(); ++host) expect(host);
  connector_ = connect(spec_, 0, extras);
  await_all();
  for (int host = 0; host < size(); ++host) {
    if (const auto shortage = connector_->shortage(host))
      add_obstacle(*shortage, members_[host].report);
  }
  if (on_problem_ == OnProblem::record) return;
  for (const std::string& warning : problems(false)) log_warning(warning);
}

std::vector<pb::Probed> HostPool::probe(const std::vector<std::vector<int>>& targets) {
  for (int host = 0; host < size(); ++host) {
    if (!connected(host) || targets[host].empty()) continue;
    begin_probe(host, targets[host]);
    expect(host);
  }
  await_all();
  std::vector<pb::Probed> results;
  results.reserve(members_.size());
  for (Member& member : members_) results.push_back(std::exchange(member.probed, {}));
  return results;
}

void HostPool::begin_probe(int host, const std::vector<int>& targets) {
  pb::Command command;
  for (const int target : targets) {
    *command.mutable_probe()->add_targets() = report(target).listener();
  }
  send(host, command);
}

std::vector<int> HostPool::gpus() const {
  std::vector<int> counts(size());
  for (int host = 0; host < size(); ++host) counts[host] = report(host).gpus();
  return counts;
}

void HostPool::send(int host, const pb::Command& command, const SharedCommand& shared) {
  if (connected(host)) members_[host].link->send(command, shared);
}

void HostPool::read_output(int host) {
  if (connected(host)) members_[host].link->read_output();
}

void HostPool::hang_up(int host) {
  if (std::exchange(members_[host].link, nullptr)) --connected_;
}

void HostPool::close() {
  waiting_recruits_.clear();
  connected_ = 0;
  std::vector<const Connector*> busy{connector_.get()};
  for (Member& member : members_) {
    member.link.reset();
    if (member.recruit && !member.recruit->prepared) member.recruit.reset();
    if (!member.recruit) continue;
    member.recruit->timer.cancel();
    busy.push_back(member.recruit->connector.get());
  }
  out_of_time_ = false;
  deadline_.start(seconds(3), [this] { out_of_time_ = true; });
  loop_.run_until([&] {
    while (!busy.empty() && (busy.back() == nullptr || busy.back()->idle())) busy.pop_back();
    return busy.empty() || out_of_time_;
  });
}

void HostPool::reached(int host, Fd socket, pb::Prepare request) {
  log_progress(cat("reached ", address(host).name));
  AgentLink::Handlers handlers{
      .on_event = [this, host](const pb::Event& event) { on_event(host, event); },
      .on_output = [this, host](const pb::Output& output) { listener_->on_output(host, output); },
      .on_sent =
          [this, host] {
            if (listener_ != nullptr) listener_->on_sent(host);
          },
      .on_lost = [this, host](const std::string& why) { lose(host, why); }};
  try {
    members_[host].link = std::make_unique<AgentLink>(loop_, std::move(socket),
                                                      spec_.failure_timeout, std::move(handlers));
  } catch (const LimitReached& error) {
    return obstruct(host, {error.what(), "raise it on the launcher's machine"});
  }
  ++members_[host].links;
  ++connected_;
  pb::Command command;
  *command.mutable_prepare() = std::move(request);
  send(host, command);
  const auto limit = kTimeToPrepare + std::chrono::duration<double>(spec_.connect.start_timeout);
  const HostError stuck{"its agent is stuck getting ready", "check its file systems"};
  if (const auto& recruit = members_[host].recruit) {
    end_login(*recruit);
    return recruit->timer.start(limit, [this, host, stuck] { obstruct(host, stuck); });
  }
  if (first_status_ != 0 && on_problem_ == OnProblem::refuse) return;
  deadline_.start(limit, [this, stuck] {
    for (int late = 0; late < size(); ++late) {
      if (members_[late].awaited) obstruct(late, stuck);
    }
  });
}

void HostPool::on_event(int host, const pb::Event& event) {
  if (event.has_failed()) return lose(host, event.failed());
  Member& member = members_[host];
  if (event.has_prepared()) member.report = event.prepared();
  if (event.has_prepared() && member.recruit) {
    member.recruit->timer.cancel();
    member.recruit->prepared = true;
  }
  if (listener_ != nullptr) return listener_->on_event(host, event);
  if (event.signalled() == kDrainSignal) return;
  if (event.has_signalled()) return lose(host, "its agent got " + signal_name(event.signalled()));
  if (event.has_probed()) member.probed = event.probed();
  settle(host);
}

void HostPool::lose(int host, const std::string& why) {
  const auto& recruit = members_[host].recruit;
  const std::string said = recruit ? recruit->connector->trouble(0) : connector_->trouble(host);
  const std::string text = said.empty() ? why : cat(why, " (", said, ')');
  if (recruit) return give_up_recruit(host, text);
  hang_up(host);
  if (listener_ != nullptr) return listener_->on_lost(host, text);
  obstruct(host, {"lost its agent: " + text});
}

void HostPool::obstruct(int host, const HostError& obstacle) {
  if (members_[host].recruit) return give_up_recruit(host, with_fix(obstacle.text, obstacle.fix));
  hang_up(host);
  add_obstacle(obstacle, members_[host].report);
  settle(host);
}

void HostPool::expect(int host) {
  members_[host].awaited = true;
  ++awaited_;
}

void HostPool::settle(int host) {
  if (std::exchange(members_[host].awaited, false)) --awaited_;
  for (const pb::Problem& problem : report(host).problems()) {
    if (first_status_ != 0 || problem.status() == 0) continue;
    first_status_ = problem.status();
    if (on_problem_ == OnProblem::record) continue;
    deadline_.start(kTimeForOthers, [this] { out_of_time_ = true; });
  }
}

void HostPool::await_all() {
  reminder_.start(seconds(3), [this] { show_awaited(seconds(3)); });
  loop_.run_until([this] { return awaited_ == 0 || out_of_time_; });
  reminder_.cancel();
  deadline_.cancel();
  if (first_status_ == 0 || on_problem_ == OnProblem::record) return;
  throw LaunchError({.status = first_status_, .report = join(problems(true), "\n  ")});
}

void HostPool::show_awaited(seconds waited) {
  std::vector<std::string> names;
  std::string trouble;
  for (int host = 0; host < size(); ++host) {
    if (!members_[host].awaited) continue;
    names.push_back(spec_.hosts[host].name);
    if (trouble.empty() && !connected(host)) trouble = connector_->trouble(host);
  }
  log_notice(cat("waiting for ", some_of(names), trouble.empty() ? "" : cat(" (", trouble, ')')));
  reminder_.start(waited * 3, [this, waited] { show_awaited(waited * 4); });
}

// One line for each distinct problem, with the hosts that have it.
std::vector<std::string> HostPool::problems(bool fatal) const {
  std::vector<std::string> lines;
  std::map<std::string, std::vector<std::string>> hosts_with;
  for (int host = 0; host < size(); ++host) {
    for (const pb::Problem& problem : report(host).problems()) {
      if ((problem.status() != 0) != fatal) continue;
      const std::string text = with_fix(problem.text(), problem.fix());
      if (!hosts_with.contains(text)) lines.push_back(text);
      hosts_with[text].push_back(spec_.hosts[host].name);
    }
  }
  for (std::string& line : lines) line = cat(some_of(hosts_with[line]), ": ", line);
  return lines;
}

std::string with_fix(const std::string& text, const std::string& fix) {
  if (fix.empty()) return text;
  return cat(text.substr(0, text.find_last_not_of('.') + 1), "; ", fix);
}

}  // namespace hvd
