// ElasticPolicy's decisions: which workers start or leave, and when the next generation forms.
#include <cmath>
#include <functional>
#include <tuple>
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
std::vector<WorkerState*> filter(const std::vector<WorkerState*>& workers, Test test) {
  std::vector<WorkerState*> some;
  std::ranges::copy_if(workers, std::back_inserter(some), test);
  return some;
}

Seconds first_to_join(const std::vector<WorkerState*>& workers) {
  Seconds first = kNever;
  for (const WorkerState* worker : workers) {
    if (is_joining(worker)) first = std::min(first, worker->since);
  }
  return first;
}

}  // namespace

void ElasticPolicy::decide(Alarm& alarm) {
  if (!stop_cause_) evict_unresponsive(alarm);
  if (reset_.began && !reset_.aborted && !stop_cause_ && !rendezvous_.broken_links.empty() &&
      !awaits_witnesses(alarm)) {
    abort_generation(rendezvous_.network_failure);
  }
  if (is_ending()) return;
  std::vector<int> workers_on(hosts_.size());
  for (const auto& [id, worker] : workers_.all()) ++workers_on[worker.host];
  hosts_.update(alarm, options_.min_np, options_.max_np, workers_on);
  started_ ? rescale(alarm) : begin(alarm);
}

void ElasticPolicy::begin(Alarm& alarm) {
  const auto [is_over, unmet_need] = slot_wait_.check(hosts_, alarm, effects_);
  if (!unmet_need.empty()) return fail_for_slots(unmet_need, alarm.now);
  if (!is_over) return;
  started_ = true;
  reset_ = {};
  generation_ = make_generation(fill_free_slots(options_.max_np, alarm));
  effects_.spawn(generation_, 0);
}

void ElasticPolicy::rescale(Alarm& alarm) {
  Selection selection = select();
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
  spawn_more(selection.staying, alarm);
}

void ElasticPolicy::evict_unresponsive(Alarm& alarm) {
  Seconds waited_since = kNever;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.is_member() && worker.stage != Stage::busy) {
      waited_since = std::min(waited_since, worker.since);
    }
  }
  // An eviction ends the wait of the others, so all workers are judged before the first one.
  std::vector<std::pair<WorkerState*, std::string>> evictions;
  for (auto& [id, worker] : workers_.all()) {
    if (worker.retired || worker.stage != Stage::busy) continue;
    if (!worker.rank) {
      if (!alarm.is_due(std::max(worker.since, first_formed_) + options_.timeout)) continue;
      evictions.emplace_back(&worker,
                             cat("it did not call init() in ", options_.timeout.count(), " s"));
    } else if (!worker.returning && alarm.is_due(reset_.stall_deadline)) {
      evictions.emplace_back(&worker, "it hung for the stall shutdown time");
    } else if (alarm.is_due(waited_since + options_.rejoin_timeout)) {
      evictions.emplace_back(
          &worker, cat("the others waited ", options_.rejoin_timeout.count(), " s for it"));
    }
  }
  for (const auto& [worker, why] : evictions) evict(*worker, why, alarm.now);
}

void ElasticPolicy::announce(const Selection& selection, Alarm& alarm) {
  const Workers newcomers = filter(selection.staying, std::not_fn(is_member));
  const Seconds first = first_to_join(newcomers);
  int changes = selection.leaving.empty() ? 0 : frames::Notice::kRemoved;
  if (first != kNever &&
      (std::ranges::all_of(newcomers, is_joining) || alarm.is_due(first + kMoreWorkersWait))) {
    changes |= frames::Notice::kAdded;
  }
  if ((changes & ~reset_.announced) == 0) return;
  reset_.announced |= changes;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.is_member()) send(worker, frames::Notice{changes});
  }
}

void ElasticPolicy::regroup(const Selection& selection, Alarm& alarm) {
  Workers chosen = filter(selection.staying, is_joining);
  if (generation_.number == 0) {
    if (!reached_init_ && selection.staying.empty() && !failures_.empty()) {
      return fail_with_root_cause("", alarm.now);
    }
    if (std::ssize(chosen) < options_.min_np) return await_workers(std::ssize(chosen), alarm);
    const bool all_here = chosen.size() == selection.staying.size();
    if (all_here || alarm.is_due(first_to_join(chosen) + options_.timeout)) form(chosen, alarm.now);
    return;
  }

  Workers survivors = filter(selection.staying, is_member);
  survivors.insert(survivors.end(), selection.leaving.begin(), selection.leaving.end());
  if (const auto late = filter(survivors, std::not_fn(is_joining)); !late.empty()) {
    if (reset_.explained || !alarm.is_due(*reset_.began + kExplainDelay)) return;
    reset_.explained = true;
    std::vector<std::string> names(late.size());
    std::ranges::transform(late, names.begin(),
                           [&](const WorkerState* worker) { return worker->describe(); });
    return effects_.notify("waiting",
                           cat("waiting for ", some_of(names), " to join again: ", causes()));
  }
  const int slots_before = hosts_.total_slots();
  if (!may_recover(survivors, alarm.now)) return;
  if (hosts_.total_slots() != slots_before) {
    alarm.next = alarm.now;  // A host has just been blacklisted, so the selection is stale.
    return;
  }

  // Rank 0 is the oldest worker with the newest commit, preferably one that is not leaving. If it
  // has to leave, it stays for another generation to hand the state over. A worker on a host that
  // is cut off cannot do that, and a commit that only it holds has returned on no rank.
  WorkerState* const source =
      *std::ranges::max_element(survivors, {}, [&](const WorkerState* worker) {
        const bool cut_off =
            reset_.cut_off.contains(worker->host) && hosts_.slots(worker->host) == 0;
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
  if (std::ssize(chosen) < options_.min_np) {
    const bool is_held = hosts_.slots(source->host) == 0;
    return await_workers(std::ssize(chosen), alarm, is_held ? source->host : -1);
  }
  std::erase(chosen, source);
  chosen.insert(chosen.begin(), source);
  form(chosen, alarm.now);
}

void ElasticPolicy::await_workers(int present, Alarm& alarm, int held_host) {
  const std::string need = counted(options_.min_np, "worker");
  if (hosts_.can_never_have(options_.min_np, true, held_host))
    return fail_for_slots(need, alarm.now);
  // The first workers may take any time to reach init().
  if (generation_.number == 0 && present == 0 && !workers_.all().empty()) return;
  reset_.too_few_since = std::min(reset_.too_few_since, alarm.now);
  if (alarm.is_due(reset_.too_few_since + options_.timeout)) {
    return fail_for_slots(cat(need, " within ", options_.timeout.count(), " s"), alarm.now);
  }
  if (generation_.number == 0 || reset_.explained) return;
  if (hosts_.total_slots() >= options_.min_np &&
      !alarm.is_due(reset_.too_few_since + kExplainDelay)) {
    return;
  }
  reset_.explained = true;
  effects_.notify("waiting", cat("waiting for ", need, ", with ", present, " so far: ", causes()));
}

void ElasticPolicy::form(const Workers& chosen, Seconds now) {
  Generation next = make_generation(chosen);
  next.number = generation_.number + 1;
  next.commit = commit_of(chosen[0]);
  next.synchronise = !std::ranges::all_of(chosen, [&](const WorkerState* worker) {
    return worker->commit_state.intact && commit_of(worker) == next.commit;
  });
  std::map<int, int> newcomers_on;
  for (const WorkerState* worker : filter(chosen, std::not_fn(is_member))) {
    ++newcomers_on[worker->host];
  }
  for (const auto& [host, count] : newcomers_on) {
    add_cause(cat(counted(count, "worker"), " joined on ", hosts_.name(host)));
  }
  const int old_size = generation_.placement.size();
  const std::string why = causes();
  const std::optional<Seconds> began = std::exchange(reset_, {}).began;

  failures_.clear();
  generation_ = std::move(next);
  first_formed_ = std::min(first_formed_, now);
  for (auto& [id, worker] : workers_.all()) worker.rank.reset();
  assign_ranks();
  if (!began) return;
  const double milliseconds = std::max(1.0, std::round((now - *began).count() * 1000));
  effects_.notify("resized", cat("size ", old_size, " -> ", chosen.size(), " in ",
                                 milliseconds / 1000, " s: ", why));
}

void ElasticPolicy::spawn_more(const Workers& staying, Alarm& alarm) {
  // A program that cannot even start is not tried again and again.
  if (!reached_init_ && !failures_.empty()) return;
  // A starting process would take the cores that the survivors need to recover.
  if (reset_.began && std::ssize(staying) >= options_.min_np) return;
  const Workers added = fill_free_slots(options_.max_np - static_cast<int>(staying.size()), alarm);
  if (added.empty()) return;
  Workers everyone = staying;
  everyone.insert(everyone.end(), added.begin(), added.end());
  effects_.spawn(make_generation(everyone), static_cast<int>(staying.size()));
  alarm.next = alarm.now;  // The new workers have deadlines, which the next tick finds.
}

ElasticPolicy::Workers ElasticPolicy::fill_free_slots(int limit, Alarm& alarm) {
  Workers added;
  for (int host = 0; host < hosts_.size() && std::ssize(added) < limit; ++host) {
    for (int slot = 0; slot < hosts_.slots(host) && std::ssize(added) < limit; ++slot) {
      if (workers_.is_taken(host, slot) || !alarm.is_due(hosts_.next_start(host))) continue;
      added.push_back(&workers_.add(host, hosts_.name(host), slot));
      added.back()->since = alarm.now;
    }
  }
  return added;
}

ElasticPolicy::Selection ElasticPolicy::select() {
  Workers candidates;
  for (auto& [id, worker] : workers_.all()) {
    if (!worker.retired) candidates.push_back(&worker);
  }
  std::ranges::sort(candidates, {}, [](const WorkerState* worker) {
    return std::tuple(worker->rank.value_or(kMaxRanks), worker->host, worker->local_rank);
  });
  Selection selection;
  for (WorkerState* worker : candidates) {
    const bool stays = worker->local_rank < hosts_.slots(worker->host) &&
                       std::ssize(selection.staying) < options_.max_np;
    (stays ? selection.staying : selection.leaving).push_back(worker);
  }
  return selection;
}

void ElasticPolicy::fail_for_slots(const std::string& need, Seconds now) {
  const HostError errors = hosts_.shortage(need);
  std::string report = errors.text;
  if (!reset_.causes.empty()) report = cat(causes(), "; ", report);
  const Outcome root = failures_.empty() ? Outcome{} : *root_failure();
  const int status = !started_ && errors.status != 0 ? errors.status : kLauncherStatus;
  fail_job({.status = status, .report = report, .worker = root.worker, .host_lost = root.host_lost},
           now);
}

void ElasticPolicy::fail_with_root_cause(const std::string& consequence, Seconds now) {
  Outcome failure =
      failures_.empty() ? Outcome{.status = kLauncherStatus, .report = causes()} : *root_failure();
  if (!consequence.empty()) failure.report += ", and " + consequence;
  fail_job(std::move(failure), now);
}

Generation ElasticPolicy::make_generation(const Workers& workers) const {
  Generation generation;
  std::vector<std::string> names(hosts_.size());
  for (int host = 0; host < hosts_.size(); ++host) names[host] = hosts_.name(host);
  std::vector<RankSlot> slots;
  for (const WorkerState* worker : workers) {
    generation.workers.push_back(worker->id);
    slots.push_back({.host = worker->host, .local_rank = worker->local_rank});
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
