#include "launcher/policy/elastic/membership.h"

#include <set>
#include <utility>

#include "common/text.h"

namespace hvd::elastic {

Membership::Membership(const Rules& rules, Effects& effects, Time now)
    : rules_(rules),
      effects_(effects),
      roster_(rules.hosts, effects),
      workforce_(roster_, rules.grace_period, effects),
      launched_(now) {}

void Membership::host_lost(int host, const Roster::Problem& problem, Time now) {
  const std::vector<Worker*> lost = workforce_.on(host);
  const std::string report = cat("lost the host ", roster_.name(host), ": ", problem.text);
  if (!verdict_ && std::ranges::any_of(lost, [](const Worker* each) { return !each->retired; })) {
    // One that was on its way out has done no wrong.
    const std::string cause =
        roster_.slots(host) > 0 ? cat(report, " (", roster_.blacklist(host, now), ')') : report;
    if (std::ranges::none_of(lost, &Worker::is_member)) effects_.warn(cause);
    for (Worker* worker : lost) {
      if (worker->is_member()) add_cause(cause);
      if (worker->is_member()) transition_.excused = true;
      if (worker->retired) continue;
      worker->connection = 0;
      note_failure(*worker, {.status = kLauncherStatus, .report = report, .host_lost = true}, now);
    }
  }
  for (const Worker* worker : lost) workforce_.erase(worker->id);
  roster_.disconnected(host, problem, now);
}

void Membership::joined(int id, uint64_t connection, frames::Holding holding, Time now) {
  Worker* const worker = workforce_.find(id);
  if (worker == nullptr) return;
  withdrew(id, worker->connection);
  worker->connection = connection;
  if (worker->retired) return effects_.send(*worker, frames::Dismissal{*worker->retired});
  if (is_ending()) {
    return effects_.send(*worker, frames::Abort{verdict_ ? verdict_->outcome.report : *finished_});
  }
  worker->stage = Stage::joining;
  worker->since = now;
  // What a newcomer has counted by itself is no part of the job's history.
  worker->holding = worker->rank ? holding : frames::Holding{};
  program_works_ = true;
  if (!worker->rank) return roster_.good_start(worker->host);
  if (!transition_.began) transition_.began = now;
  // Without a fault, the others may still be finishing the operation that this one has finished.
  if (exchanges_->blamed_by(*worker->rank) || transition_.stall_deadline != kNever) {
    abort_generation(workforce_.describe(*worker) + " has given up on the other ranks");
  }
}

Worker* Membership::speaker(int id, uint64_t connection) {
  Worker* const worker = workforce_.find(id);
  const bool counts = worker != nullptr && !worker->retired && worker->connection == connection;
  return counts ? worker : nullptr;
}

void Membership::contributed(int id, uint64_t connection, std::string data, Time now) {
  Worker* const worker = speaker(id, connection);
  if (worker == nullptr || !worker->rank || worker->stage != Stage::busy) return;
  worker->stage = Stage::contributed;
  worker->since = now;
  exchanges_->contributed(*worker->rank, kOnlyConnection, std::move(data));
}

void Membership::lost_peer(int id, uint64_t connection, int rank) {
  const Worker* const worker = speaker(id, connection);
  if (worker == nullptr || !worker->rank || rank >= generation_.placement.size()) return;
  exchanges_->lost_peer(*worker->rank, kOnlyConnection, rank);
  // After an Abort, ranks lose each other merely because some have obeyed it sooner.
  const int other = generation_.placement.seats[rank].host;
  if (!transition_.aborted && other != worker->host) transition_.rifts.emplace(worker->host, other);
}

void Membership::withdrew(int id, uint64_t connection) {
  Worker* const worker = speaker(id, connection);
  if (worker == nullptr) return;
  worker->stage = Stage::busy;
  worker->returning = true;
  if (worker->rank) exchanges_->withdrew(*worker->rank, kOnlyConnection);
}

void Membership::returning(int id, uint64_t connection) {
  if (Worker* const worker = speaker(id, connection)) worker->returning = true;
}

void Membership::stall_shutdown(int id, uint64_t connection, Time now) {
  const Worker* const worker = speaker(id, connection);
  if (worker == nullptr || !worker->rank) return;
  transition_.stall_deadline = std::min(transition_.stall_deadline, now + kTimeToRespond);
}

void Membership::fatal(int id, const std::string& reason, Time now) {
  const Worker* const worker = workforce_.find(id);
  if (worker == nullptr || worker->retired) return;
  const std::string report =
      cat(workforce_.describe(*worker), " met an error that would recur: ", reason);
  fail({id, {.status = 1, .report = report, .rank = worker->rank}}, now);
}

void Membership::stuck(int id, const std::string& why, Time now) {
  Worker* const worker = workforce_.find(id);
  if (worker != nullptr) evict(*worker, "it was stuck: " + why, now);
}

void Membership::exited(int id, ExitStatus status, const std::string& explanation, Time now) {
  Worker* const worker = workforce_.find(id);
  if (worker == nullptr) return;
  const bool counts = !worker->retired && !verdict_;
  const bool finishes = status.number() == 0 && (worker->rank || generation_.number == 0);
  if (counts && finishes) {
    finish(*worker, now);
  } else {
    // Whatever it has left running would share its GPU with the next worker in its slot.
    if (!verdict_) effects_.signal(id, SIGKILL);
    const std::string report = cat(workforce_.describe(*worker), ' ', status.text(), explanation);
    if (counts) {
      worker->connection = 0;
      worker->rank ? add_cause(report) : effects_.warn(report + " before it joined the job");
      note_failure(*worker, {.status = status.number(), .report = report}, now);
    }
  }
  workforce_.erase(id);
}

void Membership::evict(Worker& worker, const std::string& why, Time now) {
  Workforce::end(worker, SIGKILL, now);
  if (worker.retired || verdict_) return;
  const std::string report = cat(workforce_.describe(worker), " was evicted, because ", why);
  worker.rank ? add_cause(report) : effects_.warn(report);
  note_failure(worker, {.status = 128 + SIGKILL, .report = report}, now);
}

void Membership::note_failure(Worker& worker, Outcome outcome, Time now) {
  worker.retired = outcome.report;
  outcome.rank = worker.rank;
  // A rank that has lost a peer may fail for that alone.
  const bool is_echo = worker.rank && (transition_.aborted || exchanges_->blamed_by(*worker.rank));
  if (!outcome.host_lost && !is_echo && roster_.strike(worker.host, now)) {
    do_without(worker.host, now);
  }
  if (worker.rank) {
    if (!transition_.began) transition_.began = now;
    abort_generation(outcome.report);
  } else if (!outcome.host_lost) {
    roster_.false_start(worker.host, now);
  }
  // A newcomer's failure is nothing to a job that runs.
  if (worker.rank || generation_.number == 0) {
    transition_.failures.push_back({worker.id, std::move(outcome)});
  }
}

void Membership::do_without(int host, Time now) {
  if (finished_ || roster_.slots(host) == 0) return;
  // Going on with a bad host beats stopping for want of it.
  if (roster_.total_slots() - roster_.slots(host) < rules_.min_np) return;
  effects_.warn(cat(roster_.name(host), " keeps failing, so it is ", roster_.blacklist(host, now)));
  fruitless_ = 0;
}

void Membership::add_cause(const std::string& cause) {
  if (transition_.known_causes.insert(cause).second) transition_.causes.push_back(cause);
}

void Membership::abort_generation(const std::string& reason) {
  if (std::exchange(transition_.aborted, true)) return;
  for (auto& [id, worker] : workforce_.all()) {
    if (!worker.is_member() || worker.stage == Stage::joining) continue;
    worker.stage = Stage::busy;
    effects_.send(worker, frames::Abort{reason});
  }
}

void Membership::dismiss(Worker& worker, const std::string& reason, Time now) {
  worker.retired = reason;
  if (worker.stage != Stage::joining) return Workforce::end(worker, SIGTERM, now);
  effects_.send(worker, frames::Dismissal{reason});
  Workforce::end(worker, SIGKILL, now + rules_.grace_period);
}

// The others finish by themselves, but none can join again.
void Membership::finish(const Worker& first, Time now) {
  if (first.rank) exchanges_->exited(*first.rank, "exited with status 0");
  if (finished_) return;
  finished_ = workforce_.describe(first) + " has exited with status 0, so the job is ending";
  for (auto& [id, worker] : workforce_.all()) {
    if (worker.retired || id == first.id) continue;
    if (!worker.rank && generation_.number > 0) {
      dismiss(worker, "the job has finished", now);
    } else if (std::exchange(worker.stage, Stage::busy) != Stage::busy) {
      effects_.send(worker, frames::Abort{*finished_});
    }
  }
}

void Membership::fail(Failure failure, Time now) {
  if (verdict_) return;
  for (auto& [id, worker] : workforce_.all()) {
    if (!worker.retired && worker.stage != Stage::joining && worker.connection != 0) {
      effects_.send(worker, frames::Abort{failure.outcome.report});
    }
  }
  stop(std::move(failure), SIGTERM, now + kTimeToNotice);
}

void Membership::stop(Failure failure, int signal, Time when) {
  verdict_ = std::move(failure);
  effects_.stopping(verdict_->outcome.report);
  for (auto& [id, worker] : workforce_.all()) {
    if (worker.retired) continue;
    if (worker.stage == Stage::joining) {
      worker.stage = Stage::busy;
      effects_.send(worker, frames::Abort{verdict_->outcome.report});
    }
    Workforce::end(worker, signal, when);
  }
}

void Membership::interrupted(int signal, const std::string& report, Time now) {
  interrupted_ = true;
  if (verdict_ && signal == SIGINT) return kill(now);
  if (verdict_) return;
  // No Abort for those at work: they may need each other to save a checkpoint.
  stop({-1, {.status = 128 + signal, .report = report}}, signal == SIGINT ? SIGINT : SIGTERM, now);
}

void Membership::kill(Time now) {
  for (auto& [id, worker] : workforce_.all()) Workforce::end(worker, SIGKILL, now);
}

void Membership::forward(int signal) {
  for (const auto& [id, worker] : workforce_.all()) {
    // A newcomer has no handler yet, and nothing to save.
    if (worker.is_member() || generation_.number == 0) effects_.signal(id, signal);
  }
}

// The end of the chain of blame that starts at the first failure.
const Membership::Failure* Membership::root_failure() const {
  const std::vector<Failure>& failures = transition_.failures;
  if (failures.empty()) return nullptr;
  std::map<std::optional<int>, const Failure*> of_rank;
  for (const Failure& failure : failures) of_rank.try_emplace(failure.outcome.rank, &failure);
  const Failure* root = failures.data();
  for (std::set<int> seen; root->outcome.rank && seen.insert(root->worker).second;) {
    const std::optional<int> blamed = exchanges_->blamed_by(*root->outcome.rank);
    if (blamed && of_rank.contains(blamed)) root = of_rank[blamed];
  }
  return root;
}

Outcome Membership::outcome() const {
  const Failure* const failure = verdict_ ? &*verdict_ : root_failure();
  Outcome outcome = failure != nullptr ? failure->outcome : Outcome{};
  if (!verdict_ && failure != nullptr && finished_) {
    outcome.report += ", and no new generation can form once a worker has exited with status 0";
  }
  outcome.interrupted = interrupted_;
  return outcome;
}

std::optional<int> Membership::culprit() const {
  const Failure* const failure = verdict_ ? &*verdict_ : root_failure();
  if (failure == nullptr || failure->worker < 0 || failure->outcome.host_lost) return std::nullopt;
  return failure->worker;
}

void Membership::assign_all(uint64_t /*generation*/) {
  effects_.assign(generation_);
}

void Membership::gather_all(std::vector<std::string> by_rank) {
  if (transition_.aborted) return;
  for (auto& [id, worker] : workforce_.all()) {
    if (worker.stage == Stage::contributed) worker.stage = Stage::busy;
  }
  effects_.gather(std::move(by_rank));
}

void Membership::refuse(int rank, const std::string& reason) {
  Worker* const worker = workforce_.find(generation_.workers[rank]);
  if (worker == nullptr || worker->stage != Stage::contributed) return;
  worker->stage = Stage::busy;
  effects_.send(*worker, frames::Abort{reason});
}

}  // namespace hvd::elastic
