// The life of a static job from the start of its workers, as a pure state machine that is handed
// events and the time. It decides when to stop whom, and which failure was the first.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/process.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/rendezvous.h"

namespace hvd {

// What to add to the status of a worker beside which the out-of-memory killer has just struck.
std::string oom_explanation(ExitStatus status);

class StaticPolicy {
 public:
  using Seconds = std::chrono::duration<double>;  // From any fixed moment.

  // Between Abort and SIGTERM, for ranks to raise their own errors and finish writing them.
  static constexpr Seconds kAbortDelay{1};
  // How long a rank that others blame gets to exit, and so to show its own status.
  static constexpr Seconds kSuspectTimeout{5};
  // After SIGTERM, until the user is told why the job has not ended yet.
  static constexpr Seconds kExplainDelay{2};
  // After SIGKILL, until a rank that is stuck in the kernel is given up.
  static constexpr Seconds kKillTimeout{10};

  struct Effects : RendezvousState::Effects {
    virtual void abort_all(const std::string& reason) = 0;
    virtual void signal(int rank, int signal) = 0;
    virtual void warn(const std::string& text) = 0;
  };

  StaticPolicy(const Placement& placement, Seconds grace_period, Effects& effects);

  RendezvousState& rendezvous() { return rendezvous_; }
  void exited(int rank, ExitStatus status, Seconds now);
  // Comes before the rank's exit: the out-of-memory killer has just struck beside it.
  void saw_oom_kill(int rank) { ranks_[rank].after_oom_kill = true; }
  // The rank says that it can neither go on nor exit, so it is killed.
  void stuck(int rank, const std::string& why);
  void host_lost(int host, const std::string& why, Seconds now);
  // The launcher or an agent was told to stop. A second SIGINT cuts the grace period short.
  void interrupted(int signal, const std::string& report, Seconds now);
  // Cuts the grace period short.
  void kill(Seconds now) { take(Step::kill, now); }
  // Passes a signal to every running rank, and changes nothing.
  void forward(int signal);

  // When tick() next has something to do.
  [[nodiscard]] std::optional<Seconds> deadline() const;
  void tick(Seconds now);

  [[nodiscard]] bool over() const { return running_ == 0; }
  [[nodiscard]] Outcome outcome() const;

 private:
  enum class Step { terminate_bystanders, terminate_suspect, explain, kill, give_up };
  struct Rank {
    bool running = true;
    bool signalled = false;            // From then on, how it ends says nothing about the cause.
    std::optional<ExitStatus> status;  // None if it was lost with its host.
    std::string lost;
    std::string stuck;
    bool after_oom_kill = false;
  };

  [[nodiscard]] bool stopping() const { return first_failed_ || fixed_outcome_; }
  [[nodiscard]] int suspect() const;
  [[nodiscard]] static std::string explanation(const Rank& rank);
  void stop_running(int rank);
  void begin_failure(const std::string& reason, Seconds now);
  void take(Step step, Seconds now);
  void stop(int signal, std::optional<int> except = {});
  [[nodiscard]] std::string running_ranks() const;

  const Placement& placement_;
  Seconds grace_period_;
  Effects& effects_;
  RendezvousState rendezvous_;
  std::vector<Rank> ranks_;
  int running_;
  std::multimap<Seconds, Step> agenda_;
  std::optional<int> first_failed_;  // The first that we heard of, which may be an echo.
  std::optional<Outcome> fixed_outcome_;
  bool interrupted_ = false;
};

}  // namespace hvd
