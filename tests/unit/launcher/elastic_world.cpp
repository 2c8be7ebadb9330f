#include "tests/unit/launcher/elastic_world.h"

#include <stdexcept>

#include "common/text.h"

namespace hvd::elastic {
namespace {

using Doing = World::Process::Doing;

// Catch's own assertions would take most of the time.
void insist(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

}  // namespace

World::World(const Membership::Rules& rules, uint64_t seed, int steps)
    : rules_(rules), random_(seed), steps_(steps), membership_(rules, *this, now_) {}

void World::at(double seconds, std::function<void()> event) {
  agenda_.emplace(Time(seconds), std::move(event));
}

void World::after(double most, std::function<void()> event) {
  at(now() + most * pick(1000) / 1000, std::move(event));
}

Outcome World::run() {
  Time next = now_;
  for (int turns = 0; !membership_.over(); ++turns) {
    insist(turns < 100'000 && (next != kNever || !agenda_.empty()), "the job ends");
    now_ = std::max(now_, agenda_.empty() ? next : std::min(next, agenda_.begin()->first));
    // Sometimes several events come before a decision.
    while (!agenda_.empty() && agenda_.begin()->first <= now_ + Time(pick(2) * 0.01)) {
      auto entry = agenda_.extract(agenda_.begin());
      now_ = std::max(now_, entry.key());
      entry.mapped()();
    }
    next = membership_.tick(now_);
  }
  for (const Process& process : processes) insist(!process.alive, "no process is left");
  Outcome outcome = membership_.outcome();
  insist(outcome.status != 0 || steps_done == steps_, "a job that succeeds has done its work");
  insist(outcome.status == 0 || !outcome.report.empty(), "a failure is explained");
  return outcome;
}

void World::offer(int host, int slots) {
  machines_[host].slots = slots;
  std::vector<Host> list;
  for (const auto& [number, machine] : machines_) {
    if (machine.slots > 0) list.push_back({cat('h', number), machine.slots});
  }
  membership_.roster().list(list);
}

void World::drain(int host) {
  if (machines_[host].link % 2 == 0) return;
  to_launcher(host, [this, host] { membership_.roster().drain(machines_[host].index, now_); });
}

void World::lose(int host) {
  Machine& machine = machines_[host];
  if (machine.link % 2 == 0) return;
  ++machine.link;
  for (Process& process : processes) process.alive = process.alive && process.host != host;
  after(10, [this, host, &machine] {
    for (const auto& [id, worker] : membership_.workers()) {
      if (worker.host != machine.index) continue;
      processes[id].alive = false;
      machine.lost |= !worker.retired && membership_.roster().slots(worker.host) > 0;
    }
    for (Process& process : processes) process.reported |= process.host == host;
    membership_.host_lost(machine.index, {"silence"}, now_);
  });
}

void World::kill(int worker) {
  if (worker < std::ssize(processes)) exit(worker, {.signal = SIGKILL});
}

void World::hang(int worker) {
  if (worker >= std::ssize(processes)) return;
  processes[worker].hung = true;
  // With nobody waiting for it, a hang looks like work. Then it takes an operator.
  at(now() + 3 * rules_.timeout.count(), [this, worker] {
    for (const auto& [id, other] : membership_.workers()) {
      const bool waits = !processes[id].hung && (other.is_member() || generations.empty());
      insist(!waits || !processes[worker].alive, "a worker that keeps others waiting is evicted");
    }
    kill(worker);
  });
}

void World::interrupt() {
  membership_.interrupted(SIGTERM, "stopped", now_);
}

void World::to_launcher(int host, std::function<void()> event) {
  Machine& machine = machines_[host];
  if (machine.link % 2 == 0) return;
  machine.up = std::max(machine.up, now_ + Time(pick(20) * 0.001));
  agenda_.emplace(machine.up, [&machine, link = machine.link, event = std::move(event)] {
    if (machine.link == link) event();
  });
}

// A connection of zero stands for a signal, which reaches even a process that hangs.
void World::to_worker(int worker, uint64_t connection, std::function<void(Process&)> event) {
  Machine& machine = machines_[processes[worker].host];
  machine.down = std::max(machine.down, now_ + Time(pick(20) * 0.001));
  agenda_.emplace(machine.down, [this, worker, connection, event = std::move(event)] {
    Process& process = processes[worker];
    const bool hears = connection == 0 || (!process.hung && process.connection == connection);
    if (process.alive && hears) event(process);
  });
}

void World::reach(int host, const Host& address) {
  const int number = machine_of_[host] = std::stoi(address.name.substr(1));
  Machine& machine = machines_[number];
  machine.index = host;
  insist(machine.slots > 0 && machine.link % 2 == 0, "only listed hosts are reached, and once");
  insist(!machine.lost || rules_.hosts.cooldown, "a lost host returns only after a cooldown");
  after(1, [this, host, number, &machine] {
    if (unreachable.contains(number)) return membership_.host_lost(host, {"no route"}, now_);
    ++machine.link;
    membership_.roster().ready(host, 1, kMaxRanksPerHost);
  });
}

void World::release(int host) {
  const int number = machine_of_[host];
  for (const Process& process : processes) {
    insist(process.host != number || !process.alive, "a host is released after its workers");
  }
  to_launcher(number, [this, host, number] {
    ++machines_[number].link;
    membership_.roster().disconnected(host, {}, now_);
  });
}

void World::start(const Generation& forecast, int first) {
  insist(!stopping_ && forecast.placement.size() <= rules_.max_np, "no worker too many starts");
  insist(!processes.empty() || forecast.placement.size() >= rules_.np, "a job starts with np");
  for (int rank = first; rank < forecast.placement.size(); ++rank) {
    const Seat& seat = forecast.placement.seats[rank];
    const int host = machine_of_[seat.host];
    insist(seat.local_rank < machines_[host].slots, "a worker starts in a listed slot");
    for (const Process& other : processes) {
      insist(other.reported || other.host != host || other.local_rank != seat.local_rank,
             "a slot has one process");
    }
    const int id = forecast.workers[rank];
    insist(id == std::ssize(processes), "workers are numbered in turn");
    processes.push_back({.host = host, .local_rank = seat.local_rank});
    processes.back().alive = machines_[host].link % 2 == 1;
    after(4, [this, id, host] { broken.contains(host) ? exit(id, {.code = 3}) : join(id); });
  }
}

void World::check(const Generation& generation) {
  const Generation none;
  const Generation& last = generations.empty() ? none : generations.back();
  const int size = generation.placement.size();
  insist(!stopping_ && generation.number == last.number + 1, "generations count up");
  insist(generation.number <= rules_.reset_limit.value_or(1000) + 1U, "the reset limit holds");
  const Process& source = processes[generation.workers[0]];
  const Seat& first = generation.placement.seats[0];
  const bool hands_over = first.local_rank >= membership_.roster().slots(first.host);
  const int staying = size - (hands_over ? 1 : 0);
  insist(staying >= rules_.min_np && size <= rules_.max_np + 1, "the size is within its limits");
  insist(generation.commit == source.holding.commit, "rank 0's commit is announced");
  insist(source.steps >= steps_done, "no committed step is lost");
  for (const int id : last.workers) {
    const auto worker = membership_.workers().find(id);
    if (worker == membership_.workers().end() || worker->second.retired) continue;
    insist(std::ranges::count(generation.workers, id) == 1, "every survivor takes part");
  }
  std::ptrdiff_t seniority = 0;
  for (int rank = 0; rank < size; ++rank) {
    const int id = generation.workers[rank];
    const Process& process = processes[id];
    const Seat& seat = generation.placement.seats[rank];
    insist(!process.reported && process.doing == Doing::joining, "members have asked to join");
    insist(machine_of_.at(seat.host) == process.host && seat.local_rank == process.local_rank,
           "a worker keeps its slot");
    insist(process.holding.commit <= source.holding.commit && process.steps <= source.steps,
           "rank 0 has the newest commit");
    insist(generation.synchronise || (process.weights == source.weights && process.holding.intact),
           "states that differ are synchronised");
    if (rank == 0) continue;
    const auto old_rank = std::ranges::find(last.workers, id) - last.workers.begin();
    insist(std::exchange(seniority, old_rank) <= old_rank, "survivors keep their order, and lead");
  }
}

void World::assign(const Generation& generation) {
  check(generation);
  generations.push_back(generation);
  for (const int id : generation.workers) {
    const uint64_t connection = membership_.workers().at(id).connection;
    to_worker(id, connection, [this, id, connection, number = generation.number](Process& process) {
      if (pick(100) < kills_in_recovery) return kill(id);
      process.doing = Doing::forming;
      process.generation = number;
      process.has_notice = false;
      to_launcher(process.host, [=, this] { membership_.contributed(id, connection, "", now_); });
    });
  }
}

void World::gather(std::vector<std::string> by_rank) {
  insist(by_rank.size() == generations.back().workers.size(), "an exchange has every rank");
  for (const int id : generations.back().workers) {
    const auto worker = membership_.workers().find(id);
    if (worker == membership_.workers().end()) continue;
    to_worker(id, worker->second.connection, [](Process& process) {
      if (process.doing == Doing::forming) process.doing = Doing::synchronising;
    });
  }
  at(now() + 0.1, [this, number = generations.size()] { step(number, kNever); });
}

void World::send(const Worker& worker, const frames::Frame& frame) {
  if (worker.connection == 0) return;
  to_worker(worker.id, worker.connection, [this, id = worker.id, frame](Process& process) {
    if (std::holds_alternative<frames::Notice>(frame)) {
      process.has_notice = true;
    } else if (std::holds_alternative<frames::Dismissal>(frame)) {
      insist(process.doing == Doing::joining, "a worker is dismissed when it joins");
      exit(id, {});
    } else {
      process.doing == Doing::joining ? exit(id, {.code = 1}) : recover(id, {});
    }
  });
}

void World::signal(int worker, int signal) {
  const Process& process = processes[worker];
  insist(stopping_ || !process.alive || process.hung || process.generation == 0,
         "a healthy member is never signalled");
  to_worker(worker, 0, [this, worker, signal](Process& target) {
    if (signal == SIGKILL || !target.hung) exit(worker, {.signal = signal});
  });
}

void World::tell(const std::string& kind, const std::string& text) {
  lines.push_back(cat(kind, ": ", text));
}

void World::stopping(const std::string& why) {
  insist(!std::exchange(stopping_, true), "a job stops once");
  if (why.find("state is left") == std::string::npos) return;
  for (const auto& [id, worker] : membership_.workers()) {
    insist(worker.retired || processes[id].holding.commit == 0, "a job with its state goes on");
  }
}

void World::join(int worker) {
  Process& process = processes[worker];
  if (!process.alive || process.hung) return;
  const uint64_t old = std::exchange(process.connection, ++last_connection_);
  process.doing = Doing::joining;
  const auto withdraw = [this, worker, old] { membership_.withdrew(worker, old); };
  // Another thread may hold the old connection open for a moment.
  const bool is_late = pick(4) == 0;
  if (old != 0 && !is_late) to_launcher(process.host, withdraw);
  to_launcher(process.host, [this, worker, now = process.connection, holding = process.holding] {
    membership_.joined(worker, now, holding, now_);
  });
  if (old != 0 && is_late) to_launcher(process.host, withdraw);
}

void World::recover(int worker, std::optional<int> blamed) {
  Process& process = processes[worker];
  if (process.doing == Doing::recovering || process.doing == Doing::ending) return;
  ++rollbacks;
  process.doing = Doing::recovering;
  process.holding.intact = false;
  to_launcher(process.host, [this, worker, blamed, connection = process.connection] {
    if (blamed) membership_.lost_peer(worker, connection, *blamed);
    membership_.returning(worker, connection);
  });
  after(5, [this, worker] { join(worker); });
}

void World::exit(int worker, ExitStatus status) {
  if (!std::exchange(processes[worker].alive, false)) return;
  to_launcher(processes[worker].host, [this, worker, status] {
    processes[worker].reported = true;
    membership_.exited(worker, status, "", now_);
  });
}

// The data plane: a collective ends on all ranks, or fails once one is gone, or stalls.
void World::step(size_t number, Time stalled_since) {
  const Generation generation = generations[number - 1];
  std::vector<int> waiting;
  std::optional<int> gone;
  for (int rank = 0; rank < generation.placement.size(); ++rank) {
    const Process& process = processes[generation.workers[rank]];
    const bool at_work = process.generation == number && (process.doing == Doing::synchronising ||
                                                          process.doing == Doing::training);
    if (!process.alive || (!at_work && !process.hung)) {
      gone = rank;
    } else if (!process.hung) {
      waiting.push_back(generation.workers[rank]);
    }
  }
  if (waiting.empty()) return;
  if (waiting.size() == generation.workers.size()) {
    if (meet_partition(generation)) return at(now() + 10, [this, number] { step(number, kNever); });
    commit(generation);
    stalled_since = kNever;
  } else if (gone || now_ >= stalled_since + kStallShutdown) {
    const int first = waiting[0];
    if (!gone) {
      to_launcher(processes[first].host, [this, first, connection = processes[first].connection] {
        membership_.stall_shutdown(first, connection, now_);
      });
    }
    for (const int id : waiting) recover(id, gone);
    return;
  } else {
    stalled_since = std::min(stalled_since, now_);
  }
  at(now() + 1, [this, number, stalled_since] { step(number, stalled_since); });
}

// One rank notices a broken link well before the others do.
bool World::meet_partition(const Generation& generation) {
  const auto host_of = [&](int rank) { return processes[generation.workers[rank]].host; };
  std::vector<std::pair<int, int>> broken_links;  // The later rank, then the earlier.
  for (int later = 0; later < generation.placement.size(); ++later) {
    for (int earlier = 0; earlier < later; ++earlier) {
      const int a = host_of(later);
      const int b = host_of(earlier);
      if (a != b && (isolated.contains(a) || isolated.contains(b))) {
        broken_links.emplace_back(later, earlier);
      }
    }
  }
  if (broken_links.empty()) return false;
  // While a generation forms, only the rank that dials can tell.
  auto [accuser, accused] = broken_links[pick(static_cast<int>(broken_links.size()))];
  if (processes[generation.workers[0]].doing == Doing::training) {
    if (pick(2) == 0) std::swap(accuser, accused);
    // One host has had the step's last bytes, and saved. Its commit() never returns.
    const int ahead = host_of(pick(generation.placement.size()));
    for (const int id : generation.workers) {
      if (processes[id].host != ahead) continue;
      ++processes[id].holding.commit;
      ++processes[id].steps;
    }
  }
  recover(generation.workers[accuser], accused);
  return true;
}

void World::commit(const Generation& generation) {
  const Process source = processes[generation.workers[0]];
  const bool is_sync = source.doing == Doing::synchronising;
  if (!is_sync && source.steps == step_that_crashes) return exit(generation.workers.back(), {7});
  const bool interrupted = pick(100) < (is_sync ? kills_in_recovery : kills_in_commit);
  const uint64_t weights = random_();
  bool has_notice = false;
  for (const int id : generation.workers) {
    Process& process = processes[id];
    insist(is_sync || process.weights == source.weights, "replicas agree");
    has_notice |= process.has_notice;
    if (interrupted && pick(2) == 0) continue;  // Its part of the collective has failed.
    process.doing = Doing::training;
    process.holding = {(is_sync ? generation.commit : source.holding.commit) + 1, false};
    if (is_sync && !generation.synchronise) continue;
    process.steps = source.steps + (is_sync ? 0 : 1);
    process.weights = is_sync ? source.weights : weights;
  }
  if (interrupted) return kill(generation.workers[pick(generation.placement.size())]);
  steps_done = processes[generation.workers[0]].steps;
  for (const int id : generation.workers) {
    if (steps_done == steps_) {
      processes[id].doing = Doing::ending;
      after(0.5, [this, id] { exit(id, {}); });
    } else if (has_notice && !is_sync) {
      processes[id].doing = Doing::recovering;
      processes[id].holding.intact = true;
      after(0.1, [this, id] { join(id); });
    }
  }
}

}  // namespace hvd::elastic
