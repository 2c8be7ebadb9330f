#include "launcher/job/static_supervisor.h"

#include <csignal>
#include <numeric>

#include "agent/agent.h"
#include "common/text.h"
#include "launcher/output/log.h"

namespace hvd {

StaticSupervisor::StaticSupervisor(const JobContext& around, HostPool& pool,
                                   const Placement& placement, std::optional<RunFunction> call)
    : Supervisor(around, pool, std::move(call)),
      placement_(placement),
      job_(placement, StaticPolicy::Seconds(spec_.grace_period), *this),
      timer_(loop_) {}

Outcome StaticSupervisor::run(std::vector<Environment> defaults) {
  std::vector<int> workers(placement_.size());
  std::iota(workers.begin(), workers.end(), 0);
  set_ranks(placement_, workers);
  // Several names may stand for this machine.
  const auto on_this_machine = std::ranges::count_if(
      placement_.slots, [this](const RankSlot& slot) { return pool_.is_local(slot.host); });
  for (int host = 0; host < pool_.size(); ++host) {
    const std::vector<int>& ranks = placement_.ranks_on[host];
    if (ranks.empty()) pool_.hang_up(host);
    if (!pool_.connected(host)) continue;
    open_host(host);
    set_defaults(host, std::move(defaults[host]));
    const auto sharers = pool_.is_local(host) ? on_this_machine : std::ssize(ranks);
    start_workers(placement_, ranks, workers, static_cast<int>(sharers));
  }
  await_workers();
  conclude(job_.outcome().interrupted);
  Outcome outcome = job_.outcome();
  if (outcome.rank && !outcome.host_lost) {
    outcome.evidence = evidence(*outcome.rank, placement_.describe(*outcome.rank));
  }
  return outcome;
}

void StaticSupervisor::interrupt(int signal, const std::string& report) {
  if (job_.over()) return;
  recorder_.stopping(report);
  job_.interrupted(signal, report, now());
  wind_timer();
}

void StaticSupervisor::kill() {
  job_.kill(now());
  wind_timer();
}

void StaticSupervisor::wind_timer() {
  const auto deadline = job_.deadline();
  if (!deadline) return timer_.cancel();
  timer_.start(*deadline - now(), [this] {
    job_.tick(now());
    wind_timer();
  });
}

void StaticSupervisor::on_rendezvous(const pb::Rendezvous& step) {
  RendezvousState& rendezvous = job_.rendezvous();
  const int rank = step.worker();
  if (step.has_joined()) rendezvous.joined(rank, step.connection());
  if (step.has_contributed()) rendezvous.contributed(rank, step.connection(), step.contributed());
  if (step.has_lost_peer()) rendezvous.lost_peer(rank, step.connection(), step.lost_peer());
  if (step.has_stuck()) job_.stuck(rank, step.stuck());
  if (step.has_withdrew()) rendezvous.withdrew(rank, step.connection());
}

void StaticSupervisor::on_exit(int worker, ExitStatus status, bool after_oom_kill) {
  if (after_oom_kill) job_.saw_oom_kill(worker);
  job_.exited(worker, status, now());
  wind_timer();
}

void StaticSupervisor::on_agent_signalled(int host, int signal) {
  if (signal == kDrainSignal) return;  // The standing agent waits for this job to end.
  interrupt(SIGTERM, cat("stopped, because the agent on ", placement_.host_names[host], " got ",
                         signal_name(signal)));
}

void StaticSupervisor::on_lost(int host, const std::string& why) {
  Supervisor::on_lost(host, why);
  job_.host_lost(host, why, now());
  if (job_.outcome().status == 0) {
    log_warning(cat("lost the host ", placement_.host_names[host],
                    " after its ranks had finished, ",
                    "so the end of their output may be missing: ", why));
  }
  wind_timer();
}

void StaticSupervisor::assign_all(uint64_t generation) {
  sender_.to_all(placement_, connections(), assignment(placement_, generation));
}

void StaticSupervisor::gather_all(std::vector<std::string> by_rank) {
  sender_.to_all(placement_, connections(), frames::Gathered{std::move(by_rank)});
}

void StaticSupervisor::refuse(int rank, const std::string& reason) {
  sender_.to_one(placement_.slots[rank].host, job_.rendezvous().connection(rank),
                 frames::Abort{reason});
}

void StaticSupervisor::abort_all(const std::string& reason) {
  pb::Command command;
  command.set_abort(reason);
  recorder_.stopping(reason);
  for (int host = 0; host < pool_.size(); ++host) pool_.send(host, command);
}

std::vector<uint64_t> StaticSupervisor::connections() {
  std::vector<uint64_t> all(placement_.size());
  for (int rank = 0; rank < placement_.size(); ++rank) {
    all[rank] = job_.rendezvous().connection(rank);
  }
  return all;
}

}  // namespace hvd
