// Membership's decisions: whom to start, whom to give up, and when the next generation forms.
#include <cmath>
#include <functional>
#include <utility>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/policy/elastic/membership.h"

namespace hvd::elastic {
namespace {

bool is_joining(const Worker* worker) {
  return worker->stage == Worker::Stage::joining;
}

bool is_member(const Worker* worker) {
  return worker->is_member();
}

template <typename Test>
std::vector<Worker*> those(const std::vector<Worker*>& workers, Test test) {
  std::vector<Worker*> some;
  std::ranges::copy_if(workers, std::back_inserter(some), test);
  return some;
}

Time first_to_join(const std::vector<Worker*>& workers) {
  Time first = kNever;
  for (const Worker* worker : those(workers, is_joining)) first = std::min(first, worker->since);
  return first;
}

}  // namespace

Time Membership::tick(Time now) {
  Alarm alarm{now};
  if (!verdict_) evict_stragglers(alarm);
  if (!is_ending()) {
    roster_.tend(alarm, rules_.max_np, workforce_.count_by_host());
    started_ ? steer(alarm) : begin(alarm);
  }
  workforce_.escalate(alarm);
  return alarm.next;
}

void Membership::begin(Alarm& alarm) {
  if (roster_.total_slots() < rules_.np) {
    enough_slots_since_ = kNever;
    const std::string need = counted(rules_.np, "slot") + " to start";
    if (roster_.is_hopeless(rules_.np, false)) return fail_for_slots(need, alarm.now);
    if (alarm.is_due(launched_ + rules_.timeout)) {
      return fail_for_slots(cat(need, " within ", rules_.timeout.count(), " s"), alarm.now);
    }
    if (alarm.is_due(launched_ + kTimeToExplain) && !std::exchange(transition_.explained, true)) {
      effects_.tell("waiting", cat("waiting for ", need, "; ", roster_.total_slots(), " so far"));
    }
    return;
  }
  enough_slots_since_ = std::min(enough_slots_since_, alarm.now);
  if (roster_.is_reaching() && !alarm.is_due(enough_slots_since_ + kTimeForMoreHosts)) return;
  started_ = true;
  transition_ = {};
  generation_ = line_up(workforce_.hire(rules_.max_np, alarm));
  effects_.start(generation_, 0);
}

void Membership::steer(Alarm& alarm) {
  Selection selection = workforce_.select(rules_.max_np);
  for (Worker* worker : selection.leaving) {
    if (!worker->rank) dismiss(*worker, "its slot is no longer wanted", alarm.now);
  }
  std::erase_if(selection.leaving, std::not_fn(is_member));
  if (generation_.number == 0 || transition_.began) {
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

void Membership::evict_stragglers(Alarm& alarm) {
  Time waited_since = kNever;
  for (const auto& [id, worker] : workforce_.all()) {
    if (worker.is_member() && worker.stage != Stage::busy) {
      waited_since = std::min(waited_since, worker.since);
    }
  }
  // An eviction sets the others free, so all are judged before it.
  std::vector<std::pair<Worker*, std::string>> evictions;
  for (auto& [id, worker] : workforce_.all()) {
    if (worker.retired || worker.stage != Stage::busy) continue;
    if (!worker.rank) {
      if (!alarm.is_due(std::max(worker.since, first_formed_) + rules_.timeout)) continue;
      evictions.emplace_back(&worker,
                             cat("it did not call init() in ", rules_.timeout.count(), " s"));
    } else if (!worker.returning && alarm.is_due(transition_.stall_deadline)) {
      evictions.emplace_back(&worker, "it hung for the stall shutdown time");
    } else if (alarm.is_due(waited_since + rules_.patience)) {
      evictions.emplace_back(&worker,
                             cat("the others waited ", rules_.patience.count(), " s for it"));
    }
  }
  for (const auto& [worker, why] : evictions) evict(*worker, why, alarm.now);
}

void Membership::announce(const Selection& selection, Alarm& alarm) {
  const std::vector<Worker*> newcomers = those(selection.staying, std::not_fn(is_member));
  const Time first = first_to_join(newcomers);
  int changes = selection.leaving.empty() ? 0 : frames::Notice::kRemoved;
  if (first != kNever &&
      (std::ranges::all_of(newcomers, is_joining) || alarm.is_due(first + kTimeForMoreNewcomers))) {
    changes |= frames::Notice::kAdded;
  }
  if ((changes & ~transition_.announced) == 0) return;
  transition_.announced |= changes;
  for (const auto& [id, worker] : workforce_.all()) {
    if (worker.is_member()) effects_.send(worker, frames::Notice{changes});
  }
}

void Membership::regroup(const Selection& selection, Alarm& alarm) {
  std::vector<Worker*> chosen = those(selection.staying, is_joining);
  if (generation_.number == 0) {
    if (!program_works_ && selection.staying.empty() && root_failure() != nullptr) {
      return fail_for_failure("", alarm.now);
    }
    if (std::ssize(chosen) < rules_.min_np) return await_workers(std::ssize(chosen), alarm);
    const bool all_here = chosen.size() == selection.staying.size();
    if (all_here || alarm.is_due(first_to_join(chosen) + rules_.timeout)) form(chosen, alarm.now);
    return;
  }

  std::vector<Worker*> survivors = those(selection.staying, is_member);
  survivors.insert(survivors.end(), selection.leaving.begin(), selection.leaving.end());
  if (const auto late = those(survivors, std::not_fn(is_joining)); !late.empty()) {
    if (transition_.explained || !alarm.is_due(*transition_.began + kTimeToExplain)) return;
    transition_.explained = true;
    std::vector<std::string> names(late.size());
    std::ranges::transform(late, names.begin(),
                           [&](const Worker* worker) { return workforce_.describe(*worker); });
    return effects_.tell("waiting",
                         cat("waiting for ", some_of(names), " to join again: ", causes()));
  }
  const int slots_before = roster_.total_slots();
  if (!review(survivors, alarm.now)) return;
  if (roster_.total_slots() != slots_before) {
    alarm.next = alarm.now;  // The review has blacklisted a host, so the selection is stale.
    return;
  }

  // The first of the best is the most senior, and one that stays if any does. One that has to leave
  // stays for another generation, to hand the state over.
  // A host that is cut off cannot, and a commit that only it holds has returned on no rank.
  Worker* const source = *std::ranges::max_element(survivors, {}, [&](const Worker* worker) {
    const bool cut_off = worker->host == transition_.cut_off && roster_.slots(worker->host) == 0;
    return std::pair(commit_of(worker) > 0 && !cut_off, commit_of(worker));
  });
  for (Worker* worker : selection.leaving) {
    if (worker == source) continue;
    const bool has_slot = worker->local_rank < roster_.slots(worker->host);
    const std::string reason =
        has_slot ? "the job is at its maximum size" : roster_.reason_to_leave(worker->host);
    add_cause(reason);
    dismiss(*worker, reason, alarm.now);
  }
  if (std::ssize(chosen) < rules_.min_np) return await_workers(std::ssize(chosen), alarm);
  std::erase(chosen, source);
  chosen.insert(chosen.begin(), source);
  form(chosen, alarm.now);
}

void Membership::await_workers(int present, Alarm& alarm) {
  const std::string need = counted(rules_.min_np, "worker");
  if (roster_.is_hopeless(rules_.min_np, true)) return fail_for_slots(need, alarm.now);
  // The first workers may take any time to reach init().
  if (generation_.number == 0 && present == 0 && !workforce_.all().empty()) return;
  transition_.short_since = std::min(transition_.short_since, alarm.now);
  if (alarm.is_due(transition_.short_since + rules_.timeout)) {
    return fail_for_slots(cat(need, " within ", rules_.timeout.count(), " s"), alarm.now);
  }
  if (generation_.number == 0 || transition_.explained) return;
  if (roster_.total_slots() >= rules_.min_np &&
      !alarm.is_due(transition_.short_since + kTimeToExplain)) {
    return;
  }
  transition_.explained = true;
  effects_.tell("waiting", cat("waiting for ", need, ", with ", present, " so far: ", causes()));
}

void Membership::form(const std::vector<Worker*>& chosen, Time now) {
  Generation next = line_up(chosen);
  next.number = generation_.number + 1;
  next.commit = commit_of(chosen[0]);
  next.synchronise = !std::ranges::all_of(chosen, [&](const Worker* worker) {
    return worker->holding.intact && commit_of(worker) == next.commit;
  });
  std::map<int, int> newcomers_on;
  for (const Worker* worker : those(chosen, std::not_fn(is_member))) ++newcomers_on[worker->host];
  for (const auto& [host, count] : newcomers_on) {
    add_cause(cat(counted(count, "worker"), " joined on ", roster_.name(host)));
  }
  const int old_size = generation_.placement.size();
  const std::string why = causes();
  const std::optional<Time> began = std::exchange(transition_, {}).began;

  exchanges_.reset();
  generation_ = std::move(next);
  first_formed_ = std::min(first_formed_, now);
  for (auto& [id, worker] : workforce_.all()) worker.rank.reset();
  exchanges_.emplace(generation_.placement, static_cast<Rendezvous::Effects&>(*this));
  for (int rank = 0; rank < std::ssize(chosen); ++rank) {
    chosen[rank]->rank = rank;
    chosen[rank]->stage = Stage::busy;
    chosen[rank]->returning = false;
  }
  for (int rank = 0; rank < std::ssize(chosen); ++rank) exchanges_->joined(rank, kOnlyConnection);
  if (!began) return;
  const double milliseconds = std::max(1.0, std::round((now - *began).count() * 1000));
  effects_.tell("resized", cat("size ", old_size, " -> ", chosen.size(), " in ",
                               milliseconds / 1000, " s: ", why));
}

void Membership::hire(const std::vector<Worker*>& staying, Alarm& alarm) {
  // A program that cannot even start is not tried again and again.
  if (!program_works_ && !transition_.failures.empty()) return;
  // A starting process would take the cores that the survivors need to recover.
  if (transition_.began && std::ssize(staying) >= rules_.min_np) return;
  const std::vector<Worker*> hired =
      workforce_.hire(rules_.max_np - static_cast<int>(staying.size()), alarm);
  if (hired.empty()) return;
  std::vector<Worker*> everyone = staying;
  everyone.insert(everyone.end(), hired.begin(), hired.end());
  effects_.start(line_up(everyone), static_cast<int>(staying.size()));
  alarm.next = alarm.now;  // They have deadlines of their own.
}

void Membership::fail_for_slots(const std::string& need, Time now) {
  const Roster::Problem obstacles = roster_.obstacles();
  std::string report = cat("the job cannot get ", need, ": its hosts give it ",
                           counted(roster_.total_slots(), "slot"));
  if (!obstacles.text.empty()) report += cat(" (", obstacles.text, ')');
  if (!transition_.causes.empty()) report = cat(causes(), "; ", report);
  const Failure* const failure = root_failure();
  const int status = !started_ && obstacles.status != 0 ? obstacles.status : kLauncherStatus;
  fail({failure != nullptr ? failure->worker : -1,
        {.status = status,
         .report = report,
         .host_lost = failure != nullptr && failure->outcome.host_lost}},
       now);
}

void Membership::fail_for_failure(const std::string& consequence, Time now) {
  const Failure* const root = root_failure();
  Failure failure = root != nullptr ? *root : Failure{-1, {kLauncherStatus, causes()}};
  if (!consequence.empty()) failure.outcome.report += ", and " + consequence;
  fail(std::move(failure), now);
}

Generation Membership::line_up(const std::vector<Worker*>& workers) const {
  Generation generation;
  std::vector<std::string> names(roster_.size());
  for (int host = 0; host < roster_.size(); ++host) names[host] = roster_.name(host);
  std::vector<Seat> seats;
  for (const Worker* worker : workers) {
    generation.workers.push_back(worker->id);
    seats.push_back({worker->host, worker->local_rank});
  }
  generation.placement = seat_ranks(std::move(names), std::move(seats));
  return generation;
}

std::string Membership::causes() const {
  constexpr size_t kMaxShown = 4;
  std::vector<std::string> shown = transition_.causes;
  if (shown.empty()) return "the hosts have changed";
  if (shown.size() > kMaxShown) {
    shown.resize(kMaxShown);
    shown.back() = cat(transition_.causes.size() - kMaxShown + 1, " more changes");
  }
  return join(shown, "; ");
}

}  // namespace hvd::elastic
