#include "launcher/policy/elastic/elastic_policy.h"

#include <set>
#include <utility>

#include "common/text.h"

namespace hvd {

ElasticPolicy::ElasticPolicy(const Options& options, Effects& effects, Seconds now)
    : options_(options),
      effects_(effects),
      hosts_(options.hosts, effects),
      workers_(hosts_, options.grace_period, effects),
      launched_(now) {}

void ElasticPolicy::host_lost(int host, const HostTable::Problem& problem, Seconds now) {
  const std::vector<WorkerState*> lost = workers_.on(host);
  const std::string report = cat("lost the host ", hosts_.name(host), ": ", problem.text);
  if (!result_ &&
      std::ranges::any_of(lost, [](const WorkerState* each) { return !each->retired; })) {
    // One that was on its way out has done no wrong.
    const std::string cause =
        hosts_.slots(host) > 0 ? cat(report, " (", hosts_.blacklist(host, now), ')') : report;
    if (std::ranges::none_of(lost, &WorkerState::is_member)) effects_.warn(cause);
    for (WorkerState* worker : lost) {
      if (worker->is_member()) add_cause(cause);
      if (worker->is_member()) reset_.host_fault = true;
      if (worker->retired) continue;
      worker->connection = 0;
      note_failure(*worker, {.status = kLauncherStatus, .report = report, .host_lost = true}, now);
    }
  }
  for (const WorkerState* worker : lost) workers_.erase(worker->id);
  hosts_.disconnected(host, problem, now);
}

void ElasticPolicy::joined(int id, uint64_t connection, frames::Holding holding, Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker == nullptr) return;
  withdrew(id, worker->connection);
  worker->connection = connection;
  if (worker->retired) return effects_.send(*worker, frames::Dismissal{*worker->retired});
  if (is_ending()) {
    return effects_.send(*worker, frames::Abort{result_ ? result_->outcome.report : *finished_});
  }
  worker->stage = Stage::joining;
  worker->since = now;
  // What a newcomer has counted by itself is no part of the job's history.
  worker->holding = worker->rank ? holding : frames::Holding{};
  reached_init_ = true;
  if (!worker->rank) return hosts_.start_succeeded(worker->host);
  if (!reset_.began) reset_.began = now;
  // Without a fault, the others may still be finishing the operation that this one has finished.
  if (rendezvous_->blamed_by(*worker->rank) || reset_.stall_deadline != kNever) {
    abort_generation(workers_.describe(*worker) + " has given up on the other ranks");
  }
}

WorkerState* ElasticPolicy::current_sender(int id, uint64_t connection) {
  WorkerState* const worker = workers_.find(id);
  const bool counts = worker != nullptr && !worker->retired && worker->connection == connection;
  return counts ? worker : nullptr;
}

void ElasticPolicy::contributed(int id, uint64_t connection, std::string data, Seconds now) {
  WorkerState* const worker = current_sender(id, connection);
  if (worker == nullptr || !worker->rank || worker->stage != Stage::busy) return;
  worker->stage = Stage::contributed;
  worker->since = now;
  rendezvous_->contributed(*worker->rank, kOnlyConnection, std::move(data));
}

void ElasticPolicy::lost_peer(int id, uint64_t connection, int rank) {
  const WorkerState* const worker = current_sender(id, connection);
  if (worker == nullptr || !worker->rank || rank >= generation_.placement.size()) return;
  rendezvous_->lost_peer(*worker->rank, kOnlyConnection, rank);
  // After an Abort, ranks lose each other merely because some have obeyed it sooner.
  const int other = generation_.placement.slots[rank].host;
  if (!reset_.aborted && other != worker->host) reset_.link_failures.emplace(worker->host, other);
}

void ElasticPolicy::withdrew(int id, uint64_t connection) {
  WorkerState* const worker = current_sender(id, connection);
  if (worker == nullptr) return;
  worker->stage = Stage::busy;
  worker->returning = true;
  if (worker->rank) rendezvous_->withdrew(*worker->rank, kOnlyConnection);
}

void ElasticPolicy::returning(int id, uint64_t connection) {
  if (WorkerState* const worker = current_sender(id, connection)) worker->returning = true;
}

void ElasticPolicy::stall_shutdown(int id, uint64_t connection, Seconds now) {
  const WorkerState* const worker = current_sender(id, connection);
  if (worker == nullptr || !worker->rank) return;
  reset_.stall_deadline = std::min(reset_.stall_deadline, now + kStallResponseTimeout);
}

void ElasticPolicy::fatal(int id, const std::string& reason, Seconds now) {
  const WorkerState* const worker = workers_.find(id);
  if (worker == nullptr || worker->retired) return;
  const std::string report =
      cat(workers_.describe(*worker), " met an error that would recur: ", reason);
  fail({id, {.status = 1, .report = report, .rank = worker->rank}}, now);
}

void ElasticPolicy::stuck(int id, const std::string& why, Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker != nullptr) evict(*worker, "it was stuck: " + why, now);
}

void ElasticPolicy::exited(int id, ExitStatus status, const std::string& explanation, Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker == nullptr) return;
  const bool counts = !worker->retired && !result_;
  const bool finishes = status.number() == 0 && (worker->rank || generation_.number == 0);
  if (counts && finishes) {
    finish(*worker, now);
  } else {
    // Whatever it has left running would share its GPU with the next worker in its slot.
    if (!result_) effects_.signal(id, SIGKILL);
    const std::string report = cat(workers_.describe(*worker), ' ', status.text(), explanation);
    if (counts) {
      worker->connection = 0;
      worker->rank ? add_cause(report) : effects_.warn(report + " before it joined the job");
      note_failure(*worker, {.status = status.number(), .report = report}, now);
    }
  }
  workers_.erase(id);
}

void ElasticPolicy::evict(WorkerState& worker, const std::string& why, Seconds now) {
  WorkerTable::end(worker, SIGKILL, now);
  if (worker.retired || result_) return;
  const std::string report = cat(workers_.describe(worker), " was evicted, because ", why);
  worker.rank ? add_cause(report) : effects_.warn(report);
  note_failure(worker, {.status = 128 + SIGKILL, .report = report}, now);
}

void ElasticPolicy::note_failure(WorkerState& worker, Outcome outcome, Seconds now) {
  worker.retired = outcome.report;
  outcome.rank = worker.rank;
  // A rank that has lost a peer may fail for that alone.
  const bool is_secondary = worker.rank && (reset_.aborted || rendezvous_->blamed_by(*worker.rank));
  if (!outcome.host_lost && !is_secondary && hosts_.count_failure(worker.host, now)) {
    blacklist_if_spare(worker.host, now);
  }
  if (worker.rank) {
    if (!reset_.began) reset_.began = now;
    abort_generation(outcome.report);
  } else if (!outcome.host_lost) {
    hosts_.start_failed(worker.host, now);
  }
  // A newcomer's failure is nothing to a job that runs.
  if (worker.rank || generation_.number == 0) {
    reset_.failures.push_back({worker.id, std::move(outcome)});
  }
}

void ElasticPolicy::blacklist_if_spare(int host, Seconds now) {
  if (finished_ || hosts_.slots(host) == 0) return;
  // Going on with a bad host beats stopping for want of it.
  if (hosts_.total_slots() - hosts_.slots(host) < options_.min_np) return;
  effects_.warn(cat(hosts_.name(host), " keeps failing, so it is ", hosts_.blacklist(host, now)));
  resets_without_progress_ = 0;
}

void ElasticPolicy::add_cause(const std::string& cause) {
  if (reset_.known_causes.insert(cause).second) reset_.causes.push_back(cause);
}

void ElasticPolicy::abort_generation(const std::string& reason) {
  if (std::exchange(reset_.aborted, true)) return;
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.is_member() || worker.stage == Stage::joining) continue;
    worker.stage = Stage::busy;
    effects_.send(worker, frames::Abort{reason});
  }
}

void ElasticPolicy::dismiss(WorkerState& worker, const std::string& reason, Seconds now) {
  worker.retired = reason;
  if (worker.stage != Stage::joining) return WorkerTable::end(worker, SIGTERM, now);
  effects_.send(worker, frames::Dismissal{reason});
  WorkerTable::end(worker, SIGKILL, now + options_.grace_period);
}

// The others finish by themselves, but none can join again.
void ElasticPolicy::finish(const WorkerState& first, Seconds now) {
  if (first.rank) rendezvous_->exited(*first.rank, "exited with status 0");
  if (finished_) return;
  finished_ = workers_.describe(first) + " has exited with status 0, so the job is ending";
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired || id == first.id) continue;
    if (!worker.rank && generation_.number > 0) {
      dismiss(worker, "the job has finished", now);
    } else if (std::exchange(worker.stage, Stage::busy) != Stage::busy) {
      effects_.send(worker, frames::Abort{*finished_});
    }
  }
}

void ElasticPolicy::fail(Failure failure, Seconds now) {
  if (result_) return;
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.retired && worker.stage != Stage::joining && worker.connection != 0) {
      effects_.send(worker, frames::Abort{failure.outcome.report});
    }
  }
  stop(std::move(failure), SIGTERM, now + kAbortDelay);
}

void ElasticPolicy::stop(Failure failure, int signal, Seconds when) {
  result_ = std::move(failure);
  effects_.stopping(result_->outcome.report);
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired) continue;
    if (worker.stage == Stage::joining) {
      worker.stage = Stage::busy;
      effects_.send(worker, frames::Abort{result_->outcome.report});
    }
    WorkerTable::end(worker, signal, when);
  }
}

void ElasticPolicy::interrupted(int signal, const std::string& report, Seconds now) {
  interrupted_ = true;
  if (result_ && signal == SIGINT) return kill(now);
  if (result_) return;
  // No Abort for those at work: they may need each other to save a checkpoint.
  stop({-1, {.status = 128 + signal, .report = report}}, signal == SIGINT ? SIGINT : SIGTERM, now);
}

void ElasticPolicy::kill(Seconds now) {
  for (auto& [id, worker] : workers_.all()) WorkerTable::end(worker, SIGKILL, now);
}

void ElasticPolicy::forward(int signal) {
  for (const auto& [id, worker] : workers_.all()) {
    // A newcomer has no handler yet, and nothing to save.
    if (worker.is_member() || generation_.number == 0) effects_.signal(id, signal);
  }
}

// The end of the chain of blame that starts at the first failure.
const ElasticPolicy::Failure* ElasticPolicy::root_failure() const {
  const std::vector<Failure>& failures = reset_.failures;
  if (failures.empty()) return nullptr;
  std::map<std::optional<int>, const Failure*> of_rank;
  for (const Failure& failure : failures) of_rank.try_emplace(failure.outcome.rank, &failure);
  const Failure* root = failures.data();
  for (std::set<int> seen; root->outcome.rank && seen.insert(root->worker).second;) {
    const std::optional<int> blamed = rendezvous_->blamed_by(*root->outcome.rank);
    if (blamed && of_rank.contains(blamed)) root = of_rank[blamed];
  }
  return root;
}

Outcome ElasticPolicy::outcome() const {
  const Failure* const failure = result_ ? &*result_ : root_failure();
  Outcome outcome = failure != nullptr ? failure->outcome : Outcome{};
  if (!result_ && failure != nullptr && finished_) {
    outcome.report += ", and no new generation can form once a worker has exited with status 0";
  }
  outcome.interrupted = interrupted_;
  return outcome;
}

std::optional<int> ElasticPolicy::culprit() const {
  const Failure* const failure = result_ ? &*result_ : root_failure();
  if (failure == nullptr || failure->worker < 0 || failure->outcome.host_lost) return std::nullopt;
  return failure->worker;
}

void ElasticPolicy::assign_all(uint64_t /*generation*/) {
  effects_.assign(generation_);
}

void ElasticPolicy::gather_all(std::vector<std::string> by_rank) {
  if (reset_.aborted) return;
  for (auto& [id, worker] : workers_.all()) {
    if (worker.stage == Stage::contributed) worker.stage = Stage::busy;
  }
  effects_.gather(std::move(by_rank));
}

void ElasticPolicy::refuse(int rank, const std::string& reason) {
  WorkerState* const worker = workers_.find(generation_.workers[rank]);
  if (worker == nullptr || worker->stage != Stage::contributed) return;
  worker->stage = Stage::busy;
  effects_.send(*worker, frames::Abort{reason});
}

}  // namespace hvd
