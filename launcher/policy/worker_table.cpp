#include "launcher/policy/worker_table.h"

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

std::string WorkerState::describe() const {
  return rank ? cat("rank ", *rank, " on ", host_name)
              : cat("the new worker in slot ", local_rank, " of ", host_name);
}

void WorkerState::stop(int signal, Seconds when) {
  if (when >= stop_at) return;
  stop_signal = signal;
  stop_at = when;
}

WorkerState& WorkerTable::add(int host, std::string host_name, int local_rank) {
  const int id = next_id_++;
  WorkerState& worker = workers_[id];
  worker = {.id = id, .host = host, .local_rank = local_rank, .host_name = std::move(host_name)};
  in_slot_[{host, local_rank}] = &worker;
  return worker;
}

void WorkerTable::erase(int id) {
  if (const auto gone = workers_.extract(id)) {
    in_slot_.erase({gone.mapped().host, gone.mapped().local_rank});
  }
}

void WorkerTable::escalate(Alarm& alarm, PolicyEffects& effects) {
  std::vector<std::string> killed;
  std::vector<std::string> given_up;
  for (auto next = workers_.begin(); next != workers_.end();) {
    WorkerState& worker = (next++)->second;
    if (!worker.signalled && alarm.is_due(worker.stop_at)) {
      worker.signalled = true;
      effects.signal(worker.id, worker.stop_signal);
    }
    if (worker.give_up_at == kNever && alarm.is_due(worker.kill_at)) {
      worker.signalled = true;
      worker.give_up_at = alarm.now + kKillTimeout;
      effects.signal(worker.id, SIGKILL);
      if (!worker.retired) killed.push_back(worker.describe());
    }
    if (!alarm.is_due(worker.give_up_at)) continue;
    given_up.push_back(worker.describe());
    erase(worker.id);
    alarm.next = alarm.now;  // The policy may want the slot that is free now.
  }
  if (!killed.empty()) effects.warn("killing what still runs: " + some_of(killed));
  if (!given_up.empty()) effects.warn("even SIGKILL has not ended " + some_of(given_up));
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

}  // namespace hvd
