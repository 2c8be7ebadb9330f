#include "launcher/policy/elastic/elastic_policy.h"

#include <utility>

#include "common/text.h"

namespace hvd {

ElasticPolicy::ElasticPolicy(const Options& options, PolicyEffects& effects, Seconds now)
    : Policy(options.grace_period, effects),
      options_(options),
      hosts_(options.hosts, effects),
      slot_wait_(options.np, options.timeout, now) {}

void ElasticPolicy::host_ready(int host, int slots, int max_slots) {
  hosts_.ready(host, slots, max_slots);
  going_down_.erase(host);
}

void ElasticPolicy::agent_signalled(int host, int /*signal*/, Seconds now) {
  hosts_.drain(host, now);
  going_down_.insert(host);
}

void ElasticPolicy::host_lost(int host, const HostError& error, Seconds now) {
  if (over()) return;
  const Workers lost = workers_.on(host);
  if (!stop_cause_ &&
      std::ranges::any_of(lost, [](const WorkerState* each) { return !each->retired; })) {
    std::string cause = lost_outcome(*lost[0], error).report;
    // A host that was already on its way out is not blacklisted.
    if (hosts_.slots(host) > 0) {
      const bool is_needed = !can_spare(host);
      cause += cat(" (", hosts_.lose(host, is_needed, now), ')');
    }
    if (std::ranges::none_of(lost, &WorkerState::is_member)) effects_.warn(cause);
    for (WorkerState* worker : lost) {
      if (worker->is_member()) add_cause(cause);
      if (worker->is_member()) reset_.host_fault = true;
      if (worker->retired) continue;
      worker->connection = 0;
      note_failure(*worker, lost_outcome(*worker, error), now);
    }
  }
  for (const WorkerState* worker : lost) workers_.erase(worker->id);
  hosts_.disconnected(host, error, now);
}

void ElasticPolicy::joined(int id, uint64_t connection, frames::CommitState commit_state,
                           Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker == nullptr) return;
  withdrew(id, worker->connection);
  worker->connection = connection;
  if (worker->retired) return send(*worker, frames::Dismissal{*worker->retired});
  if (is_ending()) {
    return send(*worker, frames::Abort{stop_cause_ ? stop_cause_->report : *finished_});
  }
  worker->stage = Stage::joining;
  worker->since = now;
  // What a newcomer has counted by itself is no part of the job's history.
  worker->commit_state = worker->rank ? commit_state : frames::CommitState{};
  reached_init_ = true;
  if (!worker->rank) return hosts_.start_succeeded(worker->host);
  if (!reset_.began) reset_.began = now;
  // decide() sends the Abort for a failed network.
  if (!rendezvous_.broken_links.empty()) return add_cause(rendezvous_.network_failure);
  // Without a fault there is no Abort: the others may still be in the operation that this worker
  // has finished.
  if (rendezvous_.blames.contains(*worker->rank) || reset_.stall_deadline != kNever) {
    abort_generation(worker->describe() + " has given up on the other ranks");
  }
}

void ElasticPolicy::lost_peer(int id, uint64_t connection, int rank) {
  const WorkerState* const worker = current_sender(id, connection);
  if (worker == nullptr || !worker->rank || rank >= generation_.placement.size()) return;
  blame(*worker->rank, rank);
  // After an Abort, ranks lose each other merely because some have obeyed it sooner.
  const int other = generation_.placement.slots[rank].host;
  if (!reset_.aborted && other != worker->host)
    reset_.lost_peers.insert({.from = worker->host, .to = other});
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
  const std::string report = cat(worker->describe(), " met an error that would recur: ", reason);
  fail_job({.status = 1, .report = report, .rank = worker->rank, .worker = id}, now);
}

void ElasticPolicy::stuck(int id, const std::string& why, Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker != nullptr) evict(*worker, "it was stuck: " + why, now);
}

void ElasticPolicy::exited(int id, ExitStatus status, bool after_oom_kill, Seconds now) {
  WorkerState* const worker = workers_.find(id);
  if (worker == nullptr) return;
  const bool counts = !worker->retired && !stop_cause_;
  const bool finishes = status.number() == 0 && (worker->rank || generation_.number == 0);
  // A host that goes down signals all its processes, and a script may then save and exit with 0.
  const bool is_preempted = going_down_.contains(worker->host) && !finished_;
  if (counts && finishes && !is_preempted) {
    finish(*worker, now);
  } else {
    // What the worker has left running would share its GPU with the next worker in its slot.
    if (!stop_cause_) effects_.signal(id, SIGKILL);
    if (counts) {
      Outcome failure = exit_outcome(*worker, status, after_oom_kill);
      if (is_preempted) {
        failure.report += ", after its host was told to stop";
        failure.status = failure.status == 0 ? 128 + SIGTERM : failure.status;
        failure.host_lost = reset_.host_fault = true;
      }
      worker->connection = 0;
      worker->rank ? add_cause(failure.report)
                   : effects_.warn(failure.report + " before it joined the job");
      note_failure(*worker, failure, now);
    }
  }
  workers_.erase(id);
}

int ElasticPolicy::max_local_workers(int host) const {
  return std::min(hosts_.slots(host), options_.max_np);
}

void ElasticPolicy::evict(WorkerState& worker, const std::string& why, Seconds now) {
  worker.kill(now);
  if (worker.retired || stop_cause_) return;
  const std::string report = cat(worker.describe(), " was evicted, because ", why);
  worker.rank ? add_cause(report) : effects_.warn(report);
  note_failure(
      worker, {.status = 128 + SIGKILL, .report = report, .rank = worker.rank, .worker = worker.id},
      now);
}

void ElasticPolicy::note_failure(WorkerState& worker, Outcome failure, Seconds now) {
  worker.retired = failure.report;
  // A rank that has lost a peer may fail for that alone.
  const bool is_secondary =
      worker.rank && (reset_.aborted || rendezvous_.blames.contains(*worker.rank));
  if (!failure.host_lost && !is_secondary && hosts_.count_failure(worker.host, now)) {
    blacklist_if_spare(worker.host, now);
  }
  if (worker.rank) {
    if (!reset_.began) reset_.began = now;
    abort_generation(failure.report);
  } else if (!failure.host_lost) {
    hosts_.start_failed(worker.host, now);
  }
  // A newcomer's failure is never the cause of a running job's end.
  if (worker.rank || generation_.number == 0) failures_.push_back(std::move(failure));
}

void ElasticPolicy::blacklist_if_spare(int host, Seconds now) {
  if (finished_ || hosts_.slots(host) == 0) return;
  // A job that needs the host goes on with it, however often it fails.
  if (!can_spare(host)) return;
  effects_.warn(cat(hosts_.name(host), " keeps failing, so it is ", hosts_.blacklist(host, now)));
  resets_without_progress_ = 0;
}

void ElasticPolicy::add_cause(const std::string& cause) {
  if (reset_.known_causes.insert(cause).second) reset_.causes.push_back(cause);
}

void ElasticPolicy::abort_generation(const std::string& reason) {
  if (std::exchange(reset_.aborted, true)) return;
  rendezvous_.contributions.clear();
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.is_member() || worker.stage == Stage::joining) continue;
    worker.stage = Stage::busy;
    send(worker, frames::Abort{reason});
  }
}

void ElasticPolicy::dismiss(WorkerState& worker, const std::string& reason, Seconds now) {
  worker.retired = reason;
  worker.stage == Stage::joining ? send(worker, frames::Dismissal{reason})
                                 : worker.stop(SIGTERM, now);
  worker.kill(now + grace_period_);
}

// The other members finish by themselves, but none can join again.
void ElasticPolicy::finish(WorkerState& first, Seconds now) {
  leave(first, "exited with status 0");
  if (finished_) return;
  finished_ = first.describe() + " has exited with status 0, so the job is ending";
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired || id == first.id) continue;
    if (!worker.rank && generation_.number > 0) {
      dismiss(worker, "the job has finished", now);
    } else if (std::exchange(worker.stage, Stage::busy) != Stage::busy) {
      send(worker, frames::Abort{*finished_});
    }
  }
}

void ElasticPolicy::fail_job(Outcome failure, Seconds now) {
  if (stop_cause_) return;
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.retired && worker.stage != Stage::joining && worker.connection != 0) {
      send(worker, frames::Abort{failure.report});
    }
  }
  begin_stopping(std::move(failure));
  stop_workers(SIGTERM, now + kAbortDelay);
}

void ElasticPolicy::begin_stopping(Outcome cause) {
  Policy::begin_stopping(std::move(cause));
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired || worker.stage != Stage::joining) continue;
    worker.stage = Stage::busy;
    send(worker, frames::Abort{stop_cause_->report});
  }
}

Outcome ElasticPolicy::explain_end() const {
  if (stop_cause_) return *stop_cause_;
  if (failures_.empty()) return {};
  Outcome outcome = *root_failure();
  if (finished_)
    outcome.report += ", and no new generation can form once a worker has exited with status 0";
  return outcome;
}

}  // namespace hvd
