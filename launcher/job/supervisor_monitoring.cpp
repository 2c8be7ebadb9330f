// What the Supervisor tells the JobMonitor, and what it does about a straggler.
#include "launcher/job/supervisor.h"
#include "launcher/monitor/job_monitor.h"

namespace hvd {

Supervisor::~Supervisor() {
  context_.monitor.unwatch();
}

void Supervisor::watch(const Generation& generation) {
  context_.monitor.watch({.collector = &*collector_,
                          .workers = generation.workers,
                          .on_straggler = std::bind_front(&Supervisor::drop_host_of, this)});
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

void Supervisor::drop_host_of(int rank) {
  if (!spec_.elastic.drop_stragglers || ending_) return;
  const int host = workers_.host_of(workers_.by_rank()[rank]);
  const std::string& name = policy_->generation().placement.host_names[host];
  DroppedHosts& dropped = context_.dropped_hosts;
  if (rank == 0 && dropped.has_had_rank_0) {
    return warn(name +
                " is kept: rank 0 was slow on another host too, so the script gives it more to do");
  }
  if (!policy_->can_spare(host)) return warn(name + " is kept, because --min-np needs its slots");
  dropped.names.insert(name);
  dropped.has_had_rank_0 |= rank == 0;
  warn(name + " is slow, so it is taken off the job's list of hosts (--drop-stragglers)");
  tell_hosts();
}

}  // namespace hvd
