// The part of HostPool that lets agents outlive their connections, and their launcher.
#include <algorithm>

#include "common/resource_limits.h"
#include "launcher/hosts/host_pool.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kHangUpTimeout{10};
// The ranks' report of a host that has died may come just before its connection closes.
constexpr std::chrono::seconds kSuspicionLifetime{1};
constexpr std::chrono::milliseconds kDismissalPollPeriod{50};

}  // namespace

void HostPool::allow_resuming(const JobSpec& spec, Resumption resumption) {
  resumption_ = std::move(resumption);
  const auto on_connected = [this](int host, Fd socket) {
    try {
      hosts_[host].link->connect(std::move(socket));
    } catch (const Error&) {
      return;  // This machine is at a limit. The reconnector tries again.
    }
    if (const auto& connector = hosts_[host].login.connector) connector->on_replaced();
  };
  const auto on_lost = [this](int host, const std::string& why, bool is_gone) {
    hosts_[host].is_gone = is_gone;
    if (is_gone && hosts_[host].login.connector) return on_link_lost(host, why);
    fail(host, {why});
  };
  const auto is_any_heard = [this] {
    return std::ranges::any_of(hosts_, [](const Entry& entry) {
      return entry.link && !entry.link->is_interrupted() && !entry.link->is_silent();
    });
  };
  reconnector_.emplace(loop_,
                       Reconnector::Options{.network = spec.network,
                                            .failure_timeout = spec.failure_timeout,
                                            .orphan_timeout = resumption_->orphan_timeout,
                                            .epoch = resumption_->epoch},
                       Reconnector::Handlers{.is_any_heard = is_any_heard,
                                             .on_connected = on_connected,
                                             .on_lost = on_lost,
                                             .on_superseded = resumption_->on_superseded,
                                             .notify = resumption_->notify});
}

std::vector<std::optional<pb::AgentState>> HostPool::adopt(
    const JobSpec& spec, const std::vector<AgentAddress>& agents) {
  JobSpec own = spec;
  for (const AgentAddress& agent : agents) {
    const int host = size();
    own.hosts = std::vector{agent.host};
    own.connect = agent.connect;
    Entry& entry = hosts_.emplace_back(loop_);
    entry.group = std::make_shared<const Group>(
        Group{.first = host, .spec = own, .type = connector_type(agent.connect.via)});
    entry.session = agent.session;
    entry.local = agent.local;
    entry.prepared = true;
    entry.held.emplace();
    has_started_workers_ = true;
    if (idle_ != nullptr) {
      idle_->former_hosts_[{agent.host.name, agent.host.port}] =
          static_cast<int>(agent.ranks.size());
    }
    make_link(host, Fd());
    pb::Command command;
    *command.mutable_terms() = terms(host);
    send(host, command);
    set_pending(host, true);
    on_interrupted(host, Interruption::closed);
  }
  reconnector_->set_first_contact(true);
  loop_.run_until([this] { return pending_ == 0; });
  reconnector_->set_first_contact(false);
  std::vector<std::optional<pb::AgentState>> agent_states(size());
  for (int host = 0; host < size(); ++host) {
    if (!connected(host)) continue;
    std::vector<pb::Event>& held = hosts_[host].held.value();
    agent_states[host] = std::move(*held.front().mutable_agent_state());
    held.erase(held.begin());
    hosts_[host].report = agent_states[host]->prepared();
  }
  return agent_states;
}

void HostPool::replay(int host, const pb::Event& event) {
  auto held = std::exchange(hosts_[host].held, std::nullopt);
  if (connected(host)) on_event(host, event);
  hosts_[host].held = std::move(held);
}

void HostPool::replay_held() {
  for (int host = 0; host < size(); ++host) {
    const auto held = std::exchange(hosts_[host].held, std::nullopt);
    if (!connected(host) && !is_gone(host)) {
      resumption_->dismisser->add(address_of_agent(host), resumption_->orphan_timeout);
    }
    for (const pb::Event& event : held.value_or(std::vector<pb::Event>())) replay(host, event);
  }
}

// Two sets of a job's workers would share the host's GPUs and slots, and write the same files.
bool HostPool::awaits_former_agents(int host, int count, std::chrono::duration<double> waited) {
  if (resumption_->dismisser->empty()) return false;
  const double limit = hosts_[host].group->spec.connect.start_timeout;
  bool waits = false;
  for (int each = host; each < host + count; ++each) {
    const auto progress = resumption_->dismisser->hurry(address(each));
    waits = waits || progress;
    if (!progress || progress->is_ending || waited.count() < limit) continue;
    fail(each,
         {cat("not reached in ", limit, " s", progress->error.empty() ? "" : ": ", progress->error),
          "check that the host is up and lets you in; --start-timeout allows more time"});
    return true;
  }
  if (!waits) return false;
  hosts_[host].timer.start(kDismissalPollPeriod, [this, host, count, waited] {
    if (awaits_former_agents(host, count, waited + kDismissalPollPeriod)) return;
    request_login(host);
  });
  return true;
}

void HostPool::add_session(int host, pb::Prepare& prepare) const {
  prepare.mutable_session()->set_name(hosts_[host].session.name);
  prepare.mutable_session()->set_token(hosts_[host].session.token);
  prepare.set_epoch(resumption_->epoch);
  *prepare.mutable_terms() = terms(host);
}

pb::Terms HostPool::terms(int host) const {
  pb::Terms terms;
  terms.set_orphan_timeout(resumption_->orphan_timeout);
  terms.set_ends_with_connection(is_local(host) && !resumption_->detached);
  terms.set_suspended(is_suspended_);
  return terms;
}

std::optional<AgentAddress> HostPool::agent(int host) const {
  if (!connected(host) || !resumption_ || resumption_->orphan_timeout == 0) return std::nullopt;
  return address_of_agent(host);
}

AgentAddress HostPool::address_of_agent(int host) const {
  const Entry& entry = hosts_[host];
  return AgentAddress{.host = address(host),
                      .connect = entry.group->spec.connect,
                      .session = entry.session,
                      .local = entry.local};
}

void HostPool::send_to_resumable(const pb::Command& command) {
  for (int host = 0; host < size(); ++host) {
    if (connected(host) && hosts_[host].link->is_resumable()) send(host, command);
  }
}

void HostPool::set_suspended(bool suspended) {
  if (std::exchange(is_suspended_, suspended) != suspended) send_terms();
}

void HostPool::send_terms() {
  for (int host = 0; host < size(); ++host) {
    if (!connected(host) || !hosts_[host].link->is_resumable()) continue;
    pb::Command command;
    *command.mutable_terms() = terms(host);
    send(host, command);
    // The launcher may stop or exit without waiting for a silent agent.
    hosts_[host].link->flush();
  }
}

void HostPool::release() {
  resumption_->detached = true;
  send_terms();
  is_released_ = true;
}

bool HostPool::is_acknowledged() const {
  return std::ranges::all_of(hosts_, [](const Entry& entry) {
    return !entry.link || entry.link->is_interrupted() || entry.link->is_acknowledged();
  });
}

void HostPool::confirm_output(int host, uint64_t number) {
  if (connected(host)) hosts_[host].link->confirm_output(number);
}

void HostPool::send_batch_log_position(int host, const pb::BatchLogPosition& position) {
  if (!hosts_[host].has_batch_log) return;
  pb::Command command;
  *command.mutable_batch_log_position() = position;
  send(host, command);
}

void HostPool::suspect(int host) {
  hosts_[host].suspected = std::chrono::steady_clock::now();
  if (reconnector_) reconnector_->suspect(host);
}

void HostPool::on_interrupted(int host, Interruption interruption) {
  reconnector_->interrupted(host, address_of_agent(host), interruption);
  if (std::chrono::steady_clock::now() < hosts_[host].suspected + kSuspicionLifetime) {
    reconnector_->suspect(host);
  }
}

// To a resumable agent, a connection that merely closes means nothing.
void HostPool::close_resumable(int host, std::unique_ptr<AgentLink> link) {
  const Entry& entry = hosts_[host];
  std::unique_ptr<AgentRequest> carrier = reconnector_->forget(host);
  resumption_->on_agents_changed();
  if (!link->is_resumable() || is_released_) return;
  // A takeover that reaches no host leaves the job as it was, so replay_held() does this.
  if (link->is_interrupted() && !entry.is_gone && !entry.held) {
    resumption_->dismisser->add(address_of_agent(host), resumption_->orphan_timeout);
  }
  const auto closing = closing_.emplace(closing_.end(), loop_);
  closing->login = entry.login;
  closing->carrier = std::move(carrier);
  closing->is_awaited = !link->is_interrupted();
  closing->link = std::move(link);
  const Callback erase = [this, closing] { closing_.erase(closing); };
  closing->deadline.start(kHangUpTimeout, erase);
  closing->link->hang_up(erase);
}

}  // namespace hvd
