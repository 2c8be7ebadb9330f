// The part of Supervisor that carries on from another launcher, and that leaves what the next
// needs.
#include "launcher/job/supervisor.h"
#include "launcher/monitor/job_monitor.h"
#include "launcher/policy/static_policy.h"
#include "proto/variables.h"

namespace hvd {

AgentStates Supervisor::reach(const std::vector<AgentAddress>& agents) {
  return pool_.adopt(spec_, agents);
}

void Supervisor::adopt(const std::vector<AgentAddress>& agents, const AgentStates& agent_states,
                       const Adoption& found,
                       const std::function<void(const Placement&)>& on_adopted) {
  pool_.listen(*this);
  if (spec_.elastic.wanted()) {
    make_elastic_policy();
  } else {
    policy_ = std::make_unique<StaticPolicy>(Seconds(spec_.grace_period),
                                             static_cast<PolicyEffects&>(*this));
  }
  for (int host = 0; host < pool_.size(); ++host) {
    workers_.adopt(host, agents[host], agent_states[host]);
    if (!agents[host].ranks.empty()) placed_agents_[host] = agents[host];
    if (!agent_states[host]) continue;
    routes_.adopt(host, with_variables(agent_states[host]->defaults()));
    if (!agent_states[host]->secret().empty()) secret_ = agent_states[host]->secret();
  }
  policy_->adopt(found, now());
  set_ranks(policy_->generation());
  on_adopted(policy_->generation().placement);
  for (int host = 0; host < pool_.size(); ++host) {
    if (agent_states[host]) report_ready(host);
  }
  for (const auto& [host, event] : past_events(agent_states)) pool_.replay(host, *event);
  pool_.replay_held();
  for (int host = 0; host < pool_.size(); ++host) {
    if (agent_states[host]) continue;
    if (!agents[host].has_succeeded) {
      on_lost(host, pool_.errors(host).back());
      continue;
    }
    for (const int rank : agents[host].ranks) {
      pb::Event event;
      event.mutable_exited()->set_worker(rank);
      on_event(host, event);
    }
    close_host(host, false);
  }
  if (spec_.elastic.wanted()) list_hosts(true);
}

std::vector<AgentAddress> Supervisor::agents() const {
  std::vector<AgentAddress> agents;
  for (int host = 0; host < pool_.size(); ++host) {
    const auto placed = placed_agents_.find(host);
    auto agent = placed != placed_agents_.end() ? placed->second : pool_.agent(host);
    if (agent) agents.push_back(std::move(*agent));
  }
  return agents;
}

void Supervisor::stopping(const Outcome& cause) {
  context_.monitor.interrupt(false);
  context_.recorder.stopping(cause.report);
  // Whoever has stopped the job may allow it no more time than its workers take.
  if (cause.interrupted) context_.snapshots.flush_all();
  ending_ = ending_of(cause);
  clock_.update();
  send_ending();
}

void Supervisor::send_ending() {
  pb::Command command;
  *command.mutable_ending() = ending_.value();
  pool_.send_to_resumable(command);
}

}  // namespace hvd
