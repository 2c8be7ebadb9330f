// What the Supervisor tells the JobMonitor, and what it does about a straggler.
#include "common/strings.h"
#include "launcher/job/supervisor.h"
#include "launcher/monitor/job_monitor.h"

namespace hvd {

Supervisor::~Supervisor() {
  context_.monitor.unwatch();
}

void Supervisor::watch(const Generation& generation) {
  context_.monitor.watch({.collector = &*collector_,
                          .workers = generation.workers,
                          .on_stragglers = std::bind_front(&Supervisor::drop_slow_host, this)});
}

// An attempt's end reaches the monitor through stopping(). A reset begins with one of these events.
void Supervisor::tell_monitor(const pb::Event& event) {
  const pb::Exited& exited = event.exited();
  const pb::Rendezvous& step = event.rendezvous();
  const bool is_exit = event.has_exited() && workers_.rank_of(exited.worker());
  if (is_exit) context_.monitor.note_progress(exited.progress());
  if (!spec_.resizes_in_place() || policy_->generation().number == 0 || ending_) return;
  const bool has_rejoined = step.has_joined() && workers_.rank_of(step.worker());
  const bool has_failed = has_rejoined ? !step.joined().intact()
                                       : is_exit && (exited.code() != 0 || exited.signal() != 0);
  if (!has_rejoined && !has_failed) return;
  is_reset_by_failure_ |= has_failed;
  context_.monitor.interrupt(has_failed);
}

void Supervisor::note_reset(const std::string& text) {
  context_.monitor.restart(std::exchange(is_reset_by_failure_, false) ? "failure" : "resize", text);
}

// A script may give some ranks more to do, and would then lose one healthy host after another.
void Supervisor::drop_slow_host(const Stragglers& stragglers) {
  if (!spec_.elastic.drop_stragglers || ending_) return;
  const Placement& placement = policy_->generation().placement;
  const int rank = stragglers.slowest;
  const int host = placement.slots[rank].host;
  const std::string& name = placement.host_names[host];
  if (!policy_->can_spare(host)) return warn(name + " is kept, because --min-np needs its slots");
  std::set<int> slow_hosts;
  for (const int each : stragglers.ranks) slow_hosts.insert(placement.slots[each].host);
  const auto used = std::ranges::count_if(placement.ranks_on, [](auto& on) { return !on.empty(); });
  if (2 * std::ssize(slow_hosts) > used) {
    return warn(name +
                " is kept: most hosts have a slow rank, so the script gives those more to do");
  }
  const bool is_last = rank + 1 == placement.size();
  if (context_.dropped_hosts.try_emplace(is_last ? -1 : rank, name).first->second != name) {
    return warn(cat(name, " is kept: ", is_last ? "the last rank" : cat("rank ", rank),
                    " was slow on another host too, so the script gives it more to do"));
  }
  warn(name + " is slow, so the job goes on without it (--drop-stragglers)");
  policy_->host_is_slow(name);
  tick_soon();
}

}  // namespace hvd
