// The worker processes of an elastic job, from their start until they are gone. Pure.
#pragma once

#include <csignal>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/policy/elastic/alarm.h"
#include "launcher/policy/elastic/roster.h"
#include "proto/frames.h"

namespace hvd::elastic {

struct Worker {
  enum class Stage { busy, joining, contributed };  // In the last two, it waits for the launcher.

  int id = 0;  // These three are for life.
  int host = 0;
  int local_rank = 0;

  Stage stage = Stage::busy;
  Time since{};  // When it started, or last began to wait.
  uint64_t connection = 0;
  frames::Holding holding;
  std::optional<int> rank;  // In the latest generation. A newcomer has none.
  bool returning = false;   // It has seen that generation end.

  // Why it no longer counts. It keeps its slot until its process is gone.
  std::optional<std::string> retired;
  Time due = kNever;
  int next_signal = SIGKILL;  // At `due`. Zero: it is given up.

  [[nodiscard]] bool is_member() const { return rank && !retired; }
};

inline uint64_t commit_of(const Worker* worker) {
  return worker->holding.commit;
}

class Workforce {
 public:
  // After SIGKILL, until a worker that is stuck in the kernel is given up.
  static constexpr Time kTimeToDie{10};

  struct Effects {
    virtual ~Effects() = default;
    virtual void signal(int worker, int signal) = 0;
    virtual void warn(const std::string& text) = 0;
  };

  // Who is wanted in the next generation and who is not, each in order of seniority.
  struct Selection {
    std::vector<Worker*> staying;
    std::vector<Worker*> leaving;
  };

  Workforce(const Roster& roster, Time grace_period, Effects& effects)
      : roster_(roster), grace_period_(grace_period), effects_(effects) {}

  // Adds up to `most` workers in the free slots. They are still to be started.
  std::vector<Worker*> hire(int most, Alarm& alarm);
  Selection select(int most);
  void erase(int id);

  // Sends `signal` at `when`, and SIGKILL a grace period after that. Never puts off an earlier end.
  static void end(Worker& worker, int signal, Time when);
  void escalate(Alarm& alarm);

  // Null once it is gone.
  Worker* find(int id);
  // By slot.
  std::vector<Worker*> on(int host);
  std::map<int, Worker>& all() { return workers_; }
  [[nodiscard]] const std::map<int, Worker>& all() const { return workers_; }
  [[nodiscard]] std::vector<int> count_by_host() const;
  // "rank 3 on a", or "the new worker in slot 1 of a".
  [[nodiscard]] std::string describe(const Worker& worker) const;

 private:
  const Roster& roster_;
  Time grace_period_;
  Effects& effects_;
  std::map<int, Worker> workers_;
  std::map<std::pair<int, int>, Worker*> in_slot_;  // By host and local rank.
  int next_id_ = 0;
};

}  // namespace hvd::elastic
