#include "launcher/policy/elastic/workforce.h"

#include <tuple>

#include "common/text.h"

namespace hvd::elastic {

std::vector<Worker*> Workforce::hire(int most, Alarm& alarm) {
  std::vector<Worker*> hired;
  if (most <= 0) return hired;
  for (int host = 0; host < roster_.size(); ++host) {
    for (int slot = 0; slot < roster_.slots(host) && std::ssize(hired) < most; ++slot) {
      if (in_slot_.contains({host, slot}) || !alarm.is_due(roster_.next_start(host))) continue;
      const Worker worker{.id = next_id_++, .host = host, .local_rank = slot, .since = alarm.now};
      hired.push_back(in_slot_[{host, slot}] = &(workers_[worker.id] = worker));
    }
  }
  return hired;
}

Workforce::Selection Workforce::select(int most) {
  std::vector<Worker*> candidates;
  for (auto& [id, worker] : workers_) {
    if (!worker.retired) candidates.push_back(&worker);
  }
  std::ranges::sort(candidates, {}, [](const Worker* worker) {
    return std::tuple(worker->rank.value_or(kMaxRanks), worker->host, worker->local_rank);
  });
  Selection selection;
  for (Worker* worker : candidates) {
    const bool stays =
        worker->local_rank < roster_.slots(worker->host) && std::ssize(selection.staying) < most;
    (stays ? selection.staying : selection.leaving).push_back(worker);
  }
  return selection;
}

void Workforce::erase(int id) {
  if (const auto gone = workers_.extract(id)) {
    in_slot_.erase({gone.mapped().host, gone.mapped().local_rank});
  }
}

void Workforce::end(Worker& worker, int signal, Time when) {
  if (when >= worker.due || worker.next_signal == 0) return;
  // One that has had its first signal gets no second.
  if (worker.due != kNever && worker.next_signal == SIGKILL && signal != SIGKILL) return;
  worker.due = when;
  worker.next_signal = signal;
}

void Workforce::escalate(Alarm& alarm) {
  for (auto next = workers_.begin(); next != workers_.end();) {
    Worker& worker = (next++)->second;
    while (worker.next_signal != 0 && alarm.is_due(worker.due)) {
      effects_.signal(worker.id, worker.next_signal);
      const bool killed = worker.next_signal == SIGKILL;
      worker.next_signal = killed ? 0 : SIGKILL;
      worker.due = alarm.now + (killed ? kTimeToDie : grace_period_);
    }
    if (!alarm.is_due(worker.due)) continue;
    effects_.warn("even SIGKILL has not ended " + describe(worker));
    erase(worker.id);
    alarm.next = alarm.now;  // Its slot is free now.
  }
}

Worker* Workforce::find(int id) {
  const auto found = workers_.find(id);
  return found == workers_.end() ? nullptr : &found->second;
}

std::vector<Worker*> Workforce::on(int host) {
  std::vector<Worker*> there;
  const auto end = in_slot_.lower_bound({host + 1, 0});
  for (auto slot = in_slot_.lower_bound({host, 0}); slot != end; ++slot) {
    there.push_back(slot->second);
  }
  return there;
}

std::vector<int> Workforce::count_by_host() const {
  std::vector<int> counts(roster_.size());
  for (const auto& [id, worker] : workers_) ++counts[worker.host];
  return counts;
}

std::string Workforce::describe(const Worker& worker) const {
  const std::string& host = roster_.name(worker.host);
  return worker.rank ? cat("rank ", *worker.rank, " on ", host)
                     : cat("the new worker in slot ", worker.local_rank, " of ", host);
}

}  // namespace hvd::elastic
