#include "launcher/policy/worker_table.h"

#include <tuple>

#include "common/text.h"

namespace hvd {

std::vector<WorkerState*> WorkerTable::hire(int most, Alarm& alarm) {
  std::vector<WorkerState*> hired;
  if (most <= 0) return hired;
  for (int host = 0; host < hosts_.size(); ++host) {
    for (int slot = 0; slot < hosts_.slots(host) && std::ssize(hired) < most; ++slot) {
      if (in_slot_.contains({host, slot}) || !alarm.is_due(hosts_.next_start(host))) continue;
      const WorkerState worker{
          .id = next_id_++, .host = host, .local_rank = slot, .since = alarm.now};
      hired.push_back(in_slot_[{host, slot}] = &(workers_[worker.id] = worker));
    }
  }
  return hired;
}

WorkerTable::Selection WorkerTable::select(int most) {
  std::vector<WorkerState*> candidates;
  for (auto& [id, worker] : workers_) {
    if (!worker.retired) candidates.push_back(&worker);
  }
  std::ranges::sort(candidates, {}, [](const WorkerState* worker) {
    return std::tuple(worker->rank.value_or(kMaxRanks), worker->host, worker->local_rank);
  });
  Selection selection;
  for (WorkerState* worker : candidates) {
    const bool stays =
        worker->local_rank < hosts_.slots(worker->host) && std::ssize(selection.staying) < most;
    (stays ? selection.staying : selection.leaving).push_back(worker);
  }
  return selection;
}

void WorkerTable::erase(int id) {
  if (const auto gone = workers_.extract(id)) {
    in_slot_.erase({gone.mapped().host, gone.mapped().local_rank});
  }
}

void WorkerTable::end(WorkerState& worker, int signal, Seconds when) {
  if (when >= worker.due || worker.next_signal == 0) return;
  // One that has had its first signal gets no second.
  if (worker.due != kNever && worker.next_signal == SIGKILL && signal != SIGKILL) return;
  worker.due = when;
  worker.next_signal = signal;
}

void WorkerTable::escalate(Alarm& alarm) {
  for (auto next = workers_.begin(); next != workers_.end();) {
    WorkerState& worker = (next++)->second;
    while (worker.next_signal != 0 && alarm.is_due(worker.due)) {
      effects_.signal(worker.id, worker.next_signal);
      const bool killed = worker.next_signal == SIGKILL;
      worker.next_signal = killed ? 0 : SIGKILL;
      worker.due = alarm.now + (killed ? kKillTimeout : grace_period_);
    }
    if (!alarm.is_due(worker.due)) continue;
    effects_.warn("even SIGKILL has not ended " + describe(worker));
    erase(worker.id);
    alarm.next = alarm.now;  // Its slot is free now.
  }
}

WorkerState* WorkerTable::find(int id) {
  const auto found = workers_.find(id);
  return found == workers_.end() ? nullptr : &found->second;
}

std::vector<WorkerState*> WorkerTable::on(int host) {
  std::vector<WorkerState*> there;
  const auto end = in_slot_.lower_bound({host + 1, 0});
  for (auto slot = in_slot_.lower_bound({host, 0}); slot != end; ++slot) {
    there.push_back(slot->second);
  }
  return there;
}

std::vector<int> WorkerTable::count_by_host() const {
  std::vector<int> counts(hosts_.size());
  for (const auto& [id, worker] : workers_) ++counts[worker.host];
  return counts;
}

std::string WorkerTable::describe(const WorkerState& worker) const {
  const std::string& host = hosts_.name(worker.host);
  return worker.rank ? cat("rank ", *worker.rank, " on ", host)
                     : cat("the new worker in slot ", worker.local_rank, " of ", host);
}

}  // namespace hvd
