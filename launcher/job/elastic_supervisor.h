// An attempt at an elastic job, as ElasticPolicy decides it.
#pragma once

#include <optional>

#include "config/requirements/requirements.h"
#include "launcher/hosts/route_finder.h"
#include "launcher/job/discovery.h"
#include "launcher/job/supervisor.h"
#include "launcher/policy/elastic/elastic_policy.h"

namespace hvd {

class ElasticSupervisor final : public Supervisor, ElasticPolicy::Effects {
 public:
  // `on_start` runs just before the first workers do.
  ElasticSupervisor(const JobContext& around, HostPool& pool, std::optional<RunFunction> call,
                    std::function<void(const Placement&)> on_start);

  Outcome run();

  void interrupt(int signal, const std::string& report) override;
  void kill() override;
  void forward(int signal) override { policy_.forward(signal); }
  [[nodiscard]] bool over() const override { return policy_.over(); }

 private:
  void on_event(int host, const pb::Event& event) override;
  void on_rendezvous(const pb::Rendezvous& step) override;
  void on_exit(int worker, ExitStatus status, bool after_oom_kill) override;
  void on_agent_signalled(int host, int signal) override;
  void on_finished(int host) override;
  void on_lost(int host, const std::string& why) override;

  void reach(int host, const Host& address) override;
  void release(int host) override { finish_host(host); }
  void start(const Generation& forecast, int first) override;
  void assign(const Generation& generation) override;
  void gather(std::vector<std::string> by_rank) override;
  void send(const WorkerState& worker, const frames::Frame& frame) override;
  void signal(int worker, int signal) override { signal_worker(worker, signal); }
  void tell(const std::string& kind, const std::string& text) override;
  void warn(const std::string& text) override { note_warning(text); }
  void stopping(const std::string& why) override { recorder_.stopping(why); }

  void on_prepared(int host);
  [[nodiscard]] std::optional<HostTable::Problem> objection(int host) const;
  void decide_at(Seconds when);
  void decide_soon();
  [[nodiscard]] std::vector<uint64_t> connections() const;

  std::function<void(const Placement&)> on_start_;  // Until it has run.
  std::optional<Requirements> expected_;
  JobSpec without_hosts_;  // Each recruit gets a copy.
  ElasticPolicy policy_;
  RouteFinder routes_;
  std::optional<Discovery> discovery_;
  Timer timer_;
  Seconds rested_{};  // No pass of decisions comes before this.
  bool deciding_soon_ = false;
};

}  // namespace hvd
