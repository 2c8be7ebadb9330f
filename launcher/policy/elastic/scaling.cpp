// ElasticPolicy's decisions: whom to start, whom to give up, and when the next generation forms.
#include <cmath>
#include <functional>
#include <utility>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/policy/elastic/elastic_policy.h"

namespace hvd {
namespace {

bool is_joining(const WorkerState* worker) {
  return worker->stage == WorkerState::Stage::joining;
}

bool is_member(const WorkerState* worker) {
  return worker->is_member();
}

template <typename Test>
std::vector<WorkerState*> those(const std::vector<WorkerState*>& workers, Test test) {
  std::vector<WorkerState*> some;
  std::ranges::copy_if(workers, std::back_inserter(some), test);
  return some;
}

Seconds first_to_join(const std::vector<WorkerState*>& workers) {
  Seconds first = kNever;
  for (const WorkerState* worker : those(workers, is_joining))
    first = std::min(first, worker->since);
  return first;
}

}  // namespace

Seconds ElasticPolicy::tick(Seconds now) {
  Alarm alarm{now};
  if (!result_) evict_stragglers(alarm);
  if (!is_ending()) {
    hosts_.update(alarm, options_.max_np, workers_.count_by_host());
    started_ ? rescale(alarm) : begin(alarm);
  }
  workers_.escalate(alarm);
  return alarm.next;
}

void ElasticPolicy::begin(Alarm& alarm) {
  if (hosts_.total_slots() < options_.np) {
    enough_slots_since_ = kNever;
    const std::string need = counted(options_.np, "slot") + " to start";
    if (hosts_.can_never_have(options_.np, false)) return fail_for_slots(need, alarm.now);
    if (alarm.is_due(launched_ + options_.timeout)) {
      return fail_for_slots(cat(need, " within ", options_.timeout.count(), " s"), alarm.now);
    }
    if (alarm.is_due(launched_ + kExplainDelay) && !std::exchange(reset_.explained, true)) {
      effects_.tell("waiting", cat("waiting for ", need, "; ", hosts_.total_slots(), " so far"));
    }
    return;
  }
  enough_slots_since_ = std::min(enough_slots_since_, alarm.now);
  if (hosts_.is_connecting() && !alarm.is_due(enough_slots_since_ + kMoreHostsWait)) return;
  started_ = true;
  reset_ = {};
  generation_ = make_generation(workers_.hire(options_.max_np, alarm));
  effects_.start(generation_, 0);
}

void ElasticPolicy::rescale(Alarm& alarm) {
  Selection selection = workers_.select(options_.max_np);
  for (WorkerState* worker : selection.leaving) {
    if (!worker->rank) dismiss(*worker, "its slot is no longer wanted", alarm.now);
  }
  std::erase_if(selection.leaving, std::not_fn(is_member));
  if (generation_.number == 0 || reset_.began) {
    const uint64_t before = generation_.number;
    regroup(selection, alarm);
    if (is_ending()) return;
    // What follows from a new generation is decided once its workers have been told.
    if (generation_.number != before) {
      alarm.next = alarm.now;
      return;
    }
  } else {
    announce(selection, alarm);
  }
  hire(selection.staying, alarm);
}

void ElasticPolicy::evict_stragglers(Alarm& alarm) {
  Seconds waited_since = kNever;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.is_member() && worker.stage != Stage::busy) {
      waited_since = std::min(waited_since, worker.since);
    }
  }
  // An eviction sets the others free, so all are judged before it.
  std::vector<std::pair<WorkerState*, std::string>> evictions;
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired || worker.stage != Stage::busy) continue;
    if (!worker.rank) {
      if (!alarm.is_due(std::max(worker.since, first_formed_) + options_.timeout)) continue;
      evictions.emplace_back(&worker,
                             cat("it did not call init() in ", options_.timeout.count(), " s"));
    } else if (!worker.returning && alarm.is_due(reset_.stall_deadline)) {
      evictions.emplace_back(&worker, "it hung for the stall shutdown time");
    } else if (alarm.is_due(waited_since + options_.straggler_timeout)) {
      evictions.emplace_back(
          &worker, cat("the others waited ", options_.straggler_timeout.count(), " s for it"));
    }
  }
  for (const auto& [worker, why] : evictions) evict(*worker, why, alarm.now);
}

void ElasticPolicy::announce(const Selection& selection, Alarm& alarm) {
  const std::vector<WorkerState*> newcomers = those(selection.staying, std::not_fn(is_member));
  const Seconds first = first_to_join(newcomers);
  int changes = selection.leaving.empty() ? 0 : frames::Notice::kRemoved;
  if (first != kNever &&
      (std::ranges::all_of(newcomers, is_joining) || alarm.is_due(first + kMoreWorkersWait))) {
    changes |= frames::Notice::kAdded;
  }
  if ((changes & ~reset_.announced) == 0) return;
  reset_.announced |= changes;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.is_member()) effects_.send(worker, frames::Notice{changes});
  }
}

void ElasticPolicy::regroup(const Selection& selection, Alarm& alarm) {
  std::vector<WorkerState*> chosen = those(selection.staying, is_joining);
  if (generation_.number == 0) {
    if (!reached_init_ && selection.staying.empty() && root_failure() != nullptr) {
      return fail_for_failure("", alarm.now);
    }
    if (std::ssize(chosen) < options_.min_np) return await_workers(std::ssize(chosen), alarm);
    const bool all_here = chosen.size() == selection.staying.size();
    if (all_here || alarm.is_due(first_to_join(chosen) + options_.timeout)) form(chosen, alarm.now);
    return;
  }

  std::vector<WorkerState*> survivors = those(selection.staying, is_member);
  survivors.insert(survivors.end(), selection.leaving.begin(), selection.leaving.end());
  if (const auto late = those(survivors, std::not_fn(is_joining)); !late.empty()) {
    if (reset_.explained || !alarm.is_due(*reset_.began + kExplainDelay)) return;
    reset_.explained = true;
    std::vector<std::string> names(late.size());
    std::ranges::transform(late, names.begin(),
                           [&](const WorkerState* worker) { return workers_.describe(*worker); });
    return effects_.tell("waiting",
                         cat("waiting for ", some_of(names), " to join again: ", causes()));
  }
  const int slots_before = hosts_.total_slots();
  if (!may_recover(survivors, alarm.now)) return;
  if (hosts_.total_slots() != slots_before) {
    alarm.next = alarm.now;  // The may_recover has blacklisted a host, so the selection is stale.
    return;
  }

  // The first of the best is the most senior, and one that stays if any does. One that has to leave
  // stays for another generation, to hand the state over.
  // A host that is cut off cannot, and a commit that only it holds has returned on no rank.
  WorkerState* const source =
      *std::ranges::max_element(survivors, {}, [&](const WorkerState* worker) {
        const bool cut_off = worker->host == reset_.cut_off && hosts_.slots(worker->host) == 0;
        return std::pair(commit_of(worker) > 0 && !cut_off, commit_of(worker));
      });
  for (WorkerState* worker : selection.leaving) {
    if (worker == source) continue;
    const bool has_slot = worker->local_rank < hosts_.slots(worker->host);
    const std::string reason =
        has_slot ? "the job is at its maximum size" : hosts_.reason_to_leave(worker->host);
    add_cause(reason);
    dismiss(*worker, reason, alarm.now);
  }
  if (std::ssize(chosen) < options_.min_np) return await_workers(std::ssize(chosen), alarm);
  std::erase(chosen, source);
  chosen.insert(chosen.begin(), source);
  form(chosen, alarm.now);
}

void ElasticPolicy::await_workers(int present, Alarm& alarm) {
  const std::string need = counted(options_.min_np, "worker");
  if (hosts_.can_never_have(options_.min_np, true)) return fail_for_slots(need, alarm.now);
  // The first workers may take any time to reach init().
  if (generation_.number == 0 && present == 0 && !workers_.all().empty()) return;
  reset_.short_since = std::min(reset_.short_since, alarm.now);
  if (alarm.is_due(reset_.short_since + options_.timeout)) {
    return fail_for_slots(cat(need, " within ", options_.timeout.count(), " s"), alarm.now);
  }
  if (generation_.number == 0 || reset_.explained) return;
  if (hosts_.total_slots() >= options_.min_np &&
      !alarm.is_due(reset_.short_since + kExplainDelay)) {
    return;
  }
  reset_.explained = true;
  effects_.tell("waiting", cat("waiting for ", need, ", with ", present, " so far: ", causes()));
}

void ElasticPolicy::form(const std::vector<WorkerState*>& chosen, Seconds now) {
  Generation next = make_generation(chosen);
  next.number = generation_.number + 1;
  next.commit = commit_of(chosen[0]);
  next.synchronise = !std::ranges::all_of(chosen, [&](const WorkerState* worker) {
    return worker->holding.intact && commit_of(worker) == next.commit;
  });
  std::map<int, int> newcomers_on;
  for (const WorkerState* worker : those(chosen, std::not_fn(is_member)))
    ++newcomers_on[worker->host];
  for (const auto& [host, count] : newcomers_on) {
    add_cause(cat(counted(count, "worker"), " joined on ", hosts_.name(host)));
  }
  const int old_size = generation_.placement.size();
  const std::string why = causes();
  const std::optional<Seconds> began = std::exchange(reset_, {}).began;

  rendezvous_.reset();
  generation_ = std::move(next);
  first_formed_ = std::min(first_formed_, now);
  for (auto& [id, worker] : workers_.all()) worker.rank.reset();
  rendezvous_.emplace(generation_.placement, static_cast<RendezvousState::Effects&>(*this));
  for (int rank = 0; rank < std::ssize(chosen); ++rank) {
    chosen[rank]->rank = rank;
    chosen[rank]->stage = Stage::busy;
    chosen[rank]->returning = false;
  }
  for (int rank = 0; rank < std::ssize(chosen); ++rank) rendezvous_->joined(rank, kOnlyConnection);
  if (!began) return;
  const double milliseconds = std::max(1.0, std::round((now - *began).count() * 1000));
  effects_.tell("resized", cat("size ", old_size, " -> ", chosen.size(), " in ",
                               milliseconds / 1000, " s: ", why));
}

void ElasticPolicy::hire(const std::vector<WorkerState*>& staying, Alarm& alarm) {
  // A program that cannot even start is not tried again and again.
  if (!reached_init_ && !reset_.failures.empty()) return;
  // A starting process would take the cores that the survivors need to recover.
  if (reset_.began && std::ssize(staying) >= options_.min_np) return;
  const std::vector<WorkerState*> hired =
      workers_.hire(options_.max_np - static_cast<int>(staying.size()), alarm);
  if (hired.empty()) return;
  std::vector<WorkerState*> everyone = staying;
  everyone.insert(everyone.end(), hired.begin(), hired.end());
  effects_.start(make_generation(everyone), static_cast<int>(staying.size()));
  alarm.next = alarm.now;  // They have deadlines of their own.
}

void ElasticPolicy::fail_for_slots(const std::string& need, Seconds now) {
  const HostTable::Problem errors = hosts_.errors();
  std::string report = cat("the job cannot get ", need, ": its hosts give it ",
                           counted(hosts_.total_slots(), "slot"));
  if (!errors.text.empty()) report += cat(" (", errors.text, ')');
  if (!reset_.causes.empty()) report = cat(causes(), "; ", report);
  const Failure* const failure = root_failure();
  const int status = !started_ && errors.status != 0 ? errors.status : kLauncherStatus;
  fail({failure != nullptr ? failure->worker : -1,
        {.status = status,
         .report = report,
         .host_lost = failure != nullptr && failure->outcome.host_lost}},
       now);
}

void ElasticPolicy::fail_for_failure(const std::string& consequence, Seconds now) {
  const Failure* const root = root_failure();
  Failure failure = root != nullptr ? *root : Failure{-1, {kLauncherStatus, causes()}};
  if (!consequence.empty()) failure.outcome.report += ", and " + consequence;
  fail(std::move(failure), now);
}

Generation ElasticPolicy::make_generation(const std::vector<WorkerState*>& workers) const {
  Generation generation;
  std::vector<std::string> names(hosts_.size());
  for (int host = 0; host < hosts_.size(); ++host) names[host] = hosts_.name(host);
  std::vector<RankSlot> slots;
  for (const WorkerState* worker : workers) {
    generation.workers.push_back(worker->id);
    slots.push_back({worker->host, worker->local_rank});
  }
  generation.placement = make_placement(std::move(names), std::move(slots));
  return generation;
}

std::string ElasticPolicy::causes() const {
  constexpr size_t kMaxShown = 4;
  std::vector<std::string> shown = reset_.causes;
  if (shown.empty()) return "the hosts have changed";
  if (shown.size() > kMaxShown) {
    shown.resize(kMaxShown);
    shown.back() = cat(reset_.causes.size() - kMaxShown + 1, " more changes");
  }
  return join(shown, "; ");
}

}  // namespace hvd
