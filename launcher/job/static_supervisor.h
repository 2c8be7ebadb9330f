// An attempt at a job whose ranks never change, as StaticPolicy decides it. A worker's id is its
// rank.
#pragma once

#include "launcher/job/supervisor.h"
#include "launcher/policy/static_policy.h"

namespace hvd {

class StaticSupervisor final : public Supervisor, StaticPolicy::Effects {
 public:
  StaticSupervisor(const JobContext& around, HostPool& pool, const Placement& placement,
                   std::optional<RunFunction> call);

  // `defaults` is by host.
  Outcome run(std::vector<Environment> defaults);

  void interrupt(int signal, const std::string& report) override;
  void kill() override;
  void forward(int signal) override { job_.forward(signal); }
  [[nodiscard]] bool over() const override { return job_.over(); }

 private:
  void on_rendezvous(const pb::Rendezvous& step) override;
  void on_exit(int worker, ExitStatus status, bool after_oom_kill) override;
  void on_agent_signalled(int host, int signal) override;
  void on_lost(int host, const std::string& why) override;

  void assign_all(uint64_t generation) override;
  void gather_all(std::vector<std::string> by_rank) override;
  void refuse(int rank, const std::string& reason) override;
  void abort_all(const std::string& reason) override;
  void signal(int rank, int signal) override { signal_worker(rank, signal); }
  void warn(const std::string& text) override { note_warning(text); }

  void wind_timer();
  std::vector<uint64_t> connections();

  const Placement& placement_;
  StaticPolicy job_;
  Timer timer_;
};

}  // namespace hvd
