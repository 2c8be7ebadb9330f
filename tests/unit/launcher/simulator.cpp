#include "tests/unit/launcher/simulator.h"

#include "agent/agent.h"
#include "common/strings.h"
#include "common/text.h"
#include "launcher/job/takeover.h"
#include "launcher/policy/elastic/restart_policy.h"

namespace hvd {
namespace {

using Phase = Simulator::Process::Phase;

pb::Event step_of(int worker, uint64_t connection) {
  pb::Event event;
  event.mutable_rendezvous()->set_worker(worker);
  event.mutable_rendezvous()->set_connection(connection);
  return event;
}

}  // namespace

Simulator::Simulator(const ElasticPolicy::Options& options, uint64_t seed, int steps)
    : kind_(Kind::elastic), options_(options), random_(seed), steps_(steps) {
  make_policy();
}

Simulator::Simulator(Restarts, const ElasticPolicy::Options& options, uint64_t seed, int steps)
    : kind_(Kind::restarts), options_(options), random_(seed), steps_(steps) {
  make_policy();
}

Simulator::Simulator(const std::vector<int>& ranks_on, uint64_t seed, int steps)
    : kind_(Kind::fixed), random_(seed), steps_(steps) {
  std::vector<std::string> names;
  std::vector<RankSlot> slots;
  for (int host = 0; host < std::ssize(ranks_on); ++host) {
    names.push_back(cat('h', host));
    machines_[host] = {.slots = ranks_on[host], .index = host, .link = 1};
    machine_of_[host] = host;
    for (int local = 0; local < ranks_on[host]; ++local)
      slots.push_back({.host = host, .local_rank = local});
  }
  options_.np = options_.min_np = options_.max_np = static_cast<int>(slots.size());
  policy_ =
      std::make_unique<StaticPolicy>(make_placement(names, slots), std::set<int>(),
                                     options_.grace_period, static_cast<PolicyEffects&>(*this));
}

void Simulator::make_policy() {
  PolicyEffects& effects = *this;
  if (kind_ == Kind::elastic) {
    auto policy = std::make_unique<ElasticPolicy>(options_, effects, now_);
    elastic_ = policy.get();
    policy_ = std::move(policy);
  } else if (kind_ == Kind::restarts) {
    policy_ = std::make_unique<RestartPolicy>(options_, effects, now_);
  } else {
    policy_ = std::make_unique<StaticPolicy>(options_.grace_period, effects);
  }
}

int Simulator::usable_slots(int host) const {
  return elastic_ != nullptr ? elastic_->hosts().slots(host) : kMaxRanksPerHost;
}

void Simulator::at(double seconds, std::function<void()> event) {
  events_.emplace(Seconds(seconds), std::move(event));
}

void Simulator::after(double most, std::function<void()> event) {
  at(now() + most * pick(1000) / 1000, std::move(event));
}

Outcome Simulator::run() {
  Seconds next = policy_->workers().empty() ? now_ : policy_->tick(now_);
  for (int turns = 0; epoch_ % 2 == 0 || !policy_->over(); ++turns) {
    check_rule(turns < 100'000 && (next != kNever || !events_.empty()), "the job ends");
    now_ = std::max(now_, events_.empty() ? next : std::min(next, events_.begin()->first));
    // Sometimes several events come before a decision.
    while (!events_.empty() && events_.begin()->first <= now_ + Seconds(pick(2) * 0.01)) {
      auto entry = events_.extract(events_.begin());
      now_ = std::max(now_, entry.key());
      entry.mapped()();
    }
    if (is_abandoned_) return {.status = kLauncherStatus, .report = "nothing was left"};
    next = epoch_ % 2 == 1 ? policy_->tick(now_) : kNever;
  }
  for (const Process& process : processes) check_rule(!process.alive, "no process is left");
  Outcome outcome = policy_->outcome();
  check_rule(outcome.status != 0 || steps_done == steps_, "a job that succeeds has done its work");
  check_rule(outcome.status == 0 || !outcome.report.empty(), "a failure is explained");
  if (outcome.partition && outcome.partition->is_certain) {
    for (const int host : outcome.partition->cut_off) check_cut_off(machine_of_.at(host));
  }
  return outcome;
}

void Simulator::offer(int host, int slots) {
  machines_[host].slots = slots;
  if (epoch_ % 2 == 1) list_hosts();
}

void Simulator::list_hosts() {
  std::vector<Host> list;
  for (const auto& [number, machine] : machines_) {
    if (machine.slots > 0) list.push_back({cat('h', number), machine.slots});
  }
  policy_->hosts_listed(list);
}

void Simulator::find_slow(int host) {
  policy_->host_is_slow(cat('h', host));
}

void Simulator::drain(int host) {
  if (machines_[host].link % 2 == 0) return;
  pb::Event event;
  event.set_signalled(kDrainSignal);
  report(host, event);
}

void Simulator::preempt(int host) {
  if (machines_[host].link % 2 == 0) return;
  pb::Event event;
  event.set_signalled(SIGTERM);
  report(host, event);
  for (int id = 0; id < std::ssize(processes); ++id) {
    if (processes[id].host == host) after(2, [this, id] { exit(id, {}); });
  }
  at(now() + 3, [this, host] { lose(host); });
}

void Simulator::lose(int host) {
  Machine& machine = machines_[host];
  if (machine.link % 2 == 0) return;
  ++machine.link;
  for (Process& process : processes) process.alive = process.alive && process.host != host;
  after(10, for_launcher([this, host, &machine] {
          machine.keeper.reset();
          for (const auto& [id, worker] : policy_->workers()) {
            if (worker.host != machine.index) continue;
            processes[id].alive = false;
            if (elastic_ != nullptr && !worker.retired && usable_slots(worker.host) > 0)
              machine.lost = now_;
          }
          for (Process& process : processes) process.reported |= process.host == host;
          policy_->host_lost(machine.index, {"silence"}, now_);
        }));
}

void Simulator::kill(int worker) {
  if (worker < std::ssize(processes)) exit(worker, {.signal = SIGKILL});
}

void Simulator::hang(int worker) {
  if (worker >= std::ssize(processes)) return;
  processes[worker].hung = true;
  // With nobody waiting for it, a hang looks like work. Then it takes an operator.
  at(now() + 3 * options_.timeout.count(), [this, worker, epoch = epoch_] {
    if (epoch != epoch_ || epoch % 2 == 0) return hang(worker);  // The deadlines begin again.
    for (const auto& [id, other] : policy_->workers()) {
      const bool waits =
          elastic_ != nullptr && !processes[id].hung && (other.is_member() || generations.empty());
      check_rule(!waits || !processes[worker].alive,
                 "a worker that keeps others waiting is evicted");
    }
    kill(worker);
  });
}

void Simulator::interrupt() {
  if (epoch_ % 2 == 1) policy_->interrupt(SIGTERM, "stopped", now_);
}

void Simulator::add_host(int host, const Host& address) {
  const int number = machine_of_[host] = std::stoi(address.name.substr(1));
  Machine& machine = machines_[number];
  machine.index = host;
  check_rule(machine.slots > 0 && machine.link % 2 == 0, "only listed hosts are reached, and once");
  check_rule(now_ >= machine.lost + Seconds(1), "a lost host returns only after a pause");
  after(1, for_launcher([this, host, number, &machine] {
          if (unreachable.contains(number)) return policy_->host_lost(host, {"no route"}, now_);
          ++machine.link;
          policy_->host_ready(host, 1, kMaxRanksPerHost);
        }));
}

void Simulator::release_host(int host) {
  const int number = machine_of_[host];
  for (const Process& process : processes) {
    check_rule(process.host != number || !process.alive, "a host is released after its workers");
  }
  to_launcher(number, [this, host, number] {
    ++machines_[number].link;
    machines_[number].keeper.reset();
    policy_->host_released(host, now_);
  });
}

void Simulator::spawn(const Generation& forecast, int first) {
  check_rule(!stopping_ && forecast.placement.size() <= options_.max_np,
             "no worker too many starts");
  check_rule(!processes.empty() || forecast.placement.size() >= options_.np,
             "a job starts with np");
  for (int rank = first; rank < forecast.placement.size(); ++rank) {
    const RankSlot& slot = forecast.placement.slots[rank];
    const int host = machine_of_[slot.host];
    check_rule(slot.local_rank < machines_[host].slots, "a worker starts in a listed slot");
    for (const Process& other : processes) {
      check_rule(other.reported || other.host != host || other.local_rank != slot.local_rank,
                 "a slot has one process");
    }
    const int id = forecast.workers[rank];
    check_rule(id == std::ssize(processes), "workers are numbered in turn");
    processes.push_back({.host = host, .local_rank = slot.local_rank});
    pb::Command command;
    pb::Start::Worker& entry = *command.mutable_start()->add_workers();
    command.mutable_start()->set_generation(policy_->generation().number);
    entry.set_id(id);
    entry.set_local_rank(slot.local_rank);
    std::optional<AgentStateKeeper>& keeper = machines_[host].keeper;
    (keeper ? *keeper : keeper.emplace()).note(command);
    if (kind_ != Kind::elastic) placed_[host].push_back(id);
    processes.back().alive = machines_[host].link % 2 == 1;
    after(4, [this, id, host] { broken.contains(host) ? exit(id, {.code = 3}) : join(id); });
  }
}

void Simulator::check(const Generation& generation) {
  const Generation none;
  const Generation& last = generations.empty() ? none : adopted_ ? *adopted_ : generations.back();
  const int size = generation.placement.size();
  check_rule(
      generation.number + forgotten_ == (generations.empty() ? 0 : generations.back().number) + 1,
      "generations count up");
  check_rule(!stopping_ || elastic_ == nullptr, "a stopping elastic job forms no generation");
  check_rule(generation.number <= options_.reset_limit.value_or(1000) + 1U,
             "the reset limit holds");
  const Process& source = processes[generation.workers[0]];
  const RankSlot& first = generation.placement.slots[0];
  const bool hands_over = first.local_rank >= usable_slots(first.host);
  const int staying = size - (hands_over ? 1 : 0);
  check_rule(staying >= options_.min_np && size <= options_.max_np + 1,
             "the size is within its limits");
  check_rule(generation.commit == source.commit_state.commit, "rank 0's commit is announced");
  check_rule(source.steps >= steps_done, "no committed step is lost");
  for (const int id : last.workers) {
    const auto worker = policy_->workers().find(id);
    if (worker == policy_->workers().end() || !worker->second.is_member()) continue;
    check_rule(std::ranges::count(generation.workers, id) == 1, "every survivor takes part");
  }
  std::ptrdiff_t seniority = 0;
  for (int rank = 0; rank < size; ++rank) {
    const int id = generation.workers[rank];
    const Process& process = processes[id];
    const RankSlot& slot = generation.placement.slots[rank];
    check_rule(!process.reported && process.phase == Phase::joining, "members have asked to join");
    check_rule(machine_of_.at(slot.host) == process.host && slot.local_rank == process.local_rank,
               "a worker keeps its slot");
    check_rule(
        process.commit_state.commit <= source.commit_state.commit && process.steps <= source.steps,
        "rank 0 has the newest commit");
    check_rule(generation.synchronise ||
                   (process.weights == source.weights && process.commit_state.intact),
               "states that differ are synchronised");
    if (rank == 0) continue;
    const auto old_rank = std::ranges::find(last.workers, id) - last.workers.begin();
    check_rule(std::exchange(seniority, old_rank) <= old_rank,
               "survivors keep their order, and lead");
  }
}

void Simulator::assign(const Generation& generation) {
  // A launcher that has taken over repeats an answer to the ranks that have missed it.
  if (std::ranges::all_of(generation.connections, std::identity())) {
    check(generation);
    generations.push_back(generation);
    adopted_.reset();
    majority_.clear();
    forgotten_ = 0;
  }
  for (int rank = 0; rank < generation.placement.size(); ++rank) {
    const int id = generation.workers[rank];
    const uint64_t connection = generation.connections[rank];
    const frames::Assignment frame{.generation = generation.number,
                                   .rank = rank,
                                   .host_of_rank = std::vector<int>(generation.workers.size()),
                                   .commit = generation.commit};
    const auto take = [this, id, connection, number = generations.size()](Process& process) {
      check_rule(process.phase == Phase::joining, "a worker gets one answer to its request");
      if (pick(100) < kills_in_recovery) return kill(id);
      process.phase = Phase::forming;
      process.generation = number;
      process.has_notice = false;
      pb::Event event = step_of(id, connection);
      event.mutable_rendezvous()->set_contributed(cat(connection));
      report(process.host, event);
    };
    to_worker(id, connection, frame, take);
  }
  if (pick(100) < launcher_kills) at(now(), [this] { kill_launcher(3); });
}

void Simulator::gather(const Generation& generation, std::vector<std::string> by_rank) {
  check_rule(by_rank.size() == generations.back().workers.size(), "an exchange has every rank");
  for (int rank = 0; rank < generation.placement.size(); ++rank) {
    check_rule(by_rank[rank] == cat(generations.back().connections[rank]),
               "an exchange has each rank's own contribution");
    to_worker(generation.workers[rank], generation.connections[rank], frames::Gathered{},
              [](Process& process) {
                check_rule(
                    process.phase != Phase::synchronising && process.phase != Phase::training,
                    "an exchange is answered once");
                if (process.phase == Phase::forming) process.phase = Phase::synchronising;
              });
  }
  if (std::exchange(stepping_, generations.size()) != generations.size()) {
    at(now() + 0.1, [this, number = stepping_] { step(number, kNever); });
  }
  if (pick(100) < launcher_kills) at(now(), [this] { kill_launcher(3); });
}

void Simulator::abort_all(const std::string& reason) {
  aborted_ = true;
  for (int id = 0; id < std::ssize(processes); ++id)
    send(id, processes[id].connection, frames::Abort{reason});
}

void Simulator::send(int id, uint64_t connection, const frames::Frame& frame) {
  to_worker(id, connection, frame, [this, id, frame](Process& process) {
    if (std::holds_alternative<frames::Notice>(frame)) {
      process.has_notice = true;
    } else if (std::holds_alternative<frames::Dismissal>(frame)) {
      check_rule(process.phase == Phase::joining, "a worker is dismissed when it joins");
      exit(id, {});
    } else {
      process.phase == Phase::joining ? exit(id, {.code = 1}) : recover(id, {});
    }
  });
}

void Simulator::signal(int worker, int signal) {
  Process& process = processes[worker];
  check_rule(stopping_ || !process.alive || process.hung || process.generation == 0,
             "a healthy member is never signalled");
  if (signal != SIGKILL) {
    check_rule(std::exchange(process.first_signal, now_) == kNever,
               "a worker is asked to stop once");
  } else if (process.alive && !process.hung && process.first_signal != kNever) {
    // The first signal may have been sent a little after its time.
    check_rule(now_ + Seconds(0.1) >= process.first_signal + options_.grace_period,
               "a worker gets its grace period");
  }
  to_agent(process.host, [this, worker, signal] {
    const Process& target = processes[worker];
    pb::Command command;
    command.mutable_signal()->set_worker(worker);
    command.mutable_signal()->set_number(signal);
    machines_[target.host].keeper.value().note(command);
    if (signal == SIGKILL || !(target.hung || target.ignores_sigterm))
      exit(worker, {.signal = signal});
  });
}

void Simulator::notify(const std::string& kind, const std::string& text) {
  lines.push_back(cat(kind, ": ", text));
}

void Simulator::warn(const std::string& text) {
  lines.push_back(text);
  if (contains(text, " is cut off from the other hosts, so "))
    check_cut_off(std::stoi(text.substr(1)));
}

void Simulator::stopping(const Outcome& cause) {
  check_rule(!std::exchange(stopping_, true), "a job stops once");
  pb::Command command;
  *command.mutable_ending() = ending_of(cause);
  for (auto& [number, machine] : machines_) {
    to_agent(number, [&keeper = machine.keeper, command] { keeper.value().note(command); });
  }
  if (is_adopting_ || cause.report.find("state is left") == std::string::npos) return;
  for (const auto& [id, worker] : policy_->workers()) {
    check_rule(worker.retired || processes[id].commit_state.commit == 0,
               "a job with its state goes on");
  }
}

void Simulator::join(int worker) {
  Process& process = processes[worker];
  if (!process.alive || process.hung) return;
  if (aborted_) return exit(worker, {.code = 1});
  const uint64_t old = std::exchange(process.connection, ++last_connection_);
  process.phase = Phase::joining;
  pb::Event withdrawal = step_of(worker, old);
  withdrawal.mutable_rendezvous()->mutable_withdrew();
  pb::Event request = step_of(worker, process.connection);
  request.mutable_rendezvous()->mutable_joined()->set_commit(process.commit_state.commit);
  request.mutable_rendezvous()->mutable_joined()->set_intact(process.commit_state.intact);
  // Another thread may hold the old connection open for a moment.
  const bool is_late = pick(4) == 0;
  if (old != 0 && !is_late) report(process.host, withdrawal);
  report(process.host, request);
  if (old != 0 && is_late) report(process.host, withdrawal);
}

void Simulator::recover(int worker, std::optional<int> blamed, const std::string& network_failure) {
  Process& process = processes[worker];
  if (process.phase == Phase::recovering || process.phase == Phase::ending) return;
  ++rollbacks;
  process.phase = Phase::recovering;
  process.commit_state.intact = false;
  pb::Event event = step_of(worker, process.connection);
  if (blamed) {
    event.mutable_rendezvous()->set_lost_peer(*blamed);
    event.mutable_rendezvous()->set_network_failure(network_failure);
    report(process.host, event);
    event = step_of(worker, process.connection);
  }
  event.mutable_rendezvous()->mutable_returning();
  report(process.host, event);
  // A static job's worker exits with the error that it has met.
  after(5, [this, worker] { elastic_ != nullptr ? join(worker) : exit(worker, {.code = 1}); });
}

void Simulator::exit(int worker, ExitStatus status) {
  if (!std::exchange(processes[worker].alive, false)) return;
  pb::Event event;
  event.mutable_exited()->set_worker(worker);
  event.mutable_exited()->set_code(status.code);
  event.mutable_exited()->set_signal(status.signal);
  report(processes[worker].host, event);
}

// The data plane: a collective ends on all ranks, or fails once one is gone, or stalls.
void Simulator::step(size_t number, Seconds stalled_since) {
  const Generation generation = generations[number - 1];
  std::vector<int> waiting;
  std::optional<int> gone;
  for (int rank = 0; rank < generation.placement.size(); ++rank) {
    const Process& process = processes[generation.workers[rank]];
    // The others wait for a rank whose link is interrupted.
    if (process.alive && !process.hung && process.generation == number &&
        process.phase == Phase::forming) {
      return at(now() + 1, [this, number] { step(number, kNever); });
    }
    const bool at_work = process.generation == number && (process.phase == Phase::synchronising ||
                                                          process.phase == Phase::training);
    if (!process.alive || (!at_work && !process.hung)) {
      gone = rank;
    } else if (!process.hung) {
      waiting.push_back(generation.workers[rank]);
    }
  }
  if (waiting.empty()) return;
  if (waiting.size() == generation.workers.size()) {
    if (meet_partition(number)) return at(now() + 20, [this, number] { step(number, kNever); });
    commit(generation);
    stalled_since = kNever;
  } else if (gone || now_ >= stalled_since + kStallShutdown) {
    const int first = waiting[0];
    if (!gone) {
      pb::Event event = step_of(first, processes[first].connection);
      event.mutable_rendezvous()->mutable_stalled()->set_fatal(true);
      report(processes[first].host, event);
    }
    for (const int id : waiting) recover(id, gone);
    return;
  } else {
    stalled_since = std::min(stalled_since, now_);
  }
  at(now() + 1, [this, number, stalled_since] { step(number, stalled_since); });
}

void Simulator::commit(const Generation& generation) {
  const Process source = processes[generation.workers[0]];
  const bool is_sync = source.phase == Phase::synchronising;
  if (!is_sync && source.steps == step_that_crashes) return exit(generation.workers.back(), {7});
  const bool interrupted = pick(100) < (is_sync ? kills_in_recovery : kills_in_commit);
  const uint64_t weights = random_();
  bool has_notice = false;
  for (const int id : generation.workers) {
    Process& process = processes[id];
    check_rule(is_sync || process.weights == source.weights, "replicas agree");
    has_notice |= process.has_notice;
    if (interrupted && pick(2) == 0) continue;  // Its part of the collective has failed.
    process.phase = Phase::training;
    process.commit_state = {(is_sync ? generation.commit : source.commit_state.commit) + 1, false};
    if (is_sync && !generation.synchronise) continue;
    process.steps = source.steps + (is_sync ? 0 : 1);
    process.weights = is_sync ? source.weights : weights;
  }
  if (interrupted) return kill(generation.workers[pick(generation.placement.size())]);
  steps_done = processes[generation.workers[0]].steps;
  for (const int id : generation.workers) {
    if (steps_done == steps_) {
      processes[id].phase = Phase::ending;
      after(0.5, [this, id] { exit(id, {}); });
    } else if (has_notice && !is_sync) {
      processes[id].phase = Phase::recovering;
      processes[id].commit_state.intact = true;
      after(0.1, [this, id] { join(id); });
    }
  }
}

}  // namespace hvd
