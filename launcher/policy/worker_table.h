// The worker processes of an elastic job, from their start until they are gone. Pure.
#pragma once

#include <csignal>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/policy/alarm.h"
#include "launcher/policy/elastic/host_table.h"
#include "proto/frames.h"

namespace hvd {

struct WorkerState {
  enum class Stage { busy, joining, contributed };  // In the last two, it waits for the launcher.

  int id = 0;  // These three are for life.
  int host = 0;
  int local_rank = 0;

  Stage stage = Stage::busy;
  Seconds since{};  // When it started, or last began to wait.
  uint64_t connection = 0;
  frames::Holding holding;
  std::optional<int> rank;  // In the latest generation. A newcomer has none.
  bool returning = false;   // It has seen that generation end.

  // Why it no longer counts. It keeps its slot until its process is gone.
  std::optional<std::string> retired;
  Seconds due = kNever;
  int next_signal = SIGKILL;  // At `due`. Zero: it is given up.

  [[nodiscard]] bool is_member() const { return rank && !retired; }
};

inline uint64_t commit_of(const WorkerState* worker) {
  return worker->holding.commit;
}

class WorkerTable {
 public:
  // After SIGKILL, until a worker that is stuck in the kernel is given up.
  static constexpr Seconds kKillTimeout{10};

  struct Effects {
    virtual ~Effects() = default;
    virtual void signal(int worker, int signal) = 0;
    virtual void warn(const std::string& text) = 0;
  };

  // Who is wanted in the next generation and who is not, each in order of seniority.
  struct Selection {
    std::vector<WorkerState*> staying;
    std::vector<WorkerState*> leaving;
  };

  WorkerTable(const HostTable& hosts, Seconds grace_period, Effects& effects)
      : hosts_(hosts), grace_period_(grace_period), effects_(effects) {}

  // Adds up to `most` workers in the free slots. They are still to be started.
  std::vector<WorkerState*> hire(int most, Alarm& alarm);
  Selection select(int most);
  void erase(int id);

  // Sends `signal` at `when`, and SIGKILL a grace period after that. Never puts off an earlier end.
  static void end(WorkerState& worker, int signal, Seconds when);
  void escalate(Alarm& alarm);

  // Null once it is gone.
  WorkerState* find(int id);
  // By slot.
  std::vector<WorkerState*> on(int host);
  std::map<int, WorkerState>& all() { return workers_; }
  [[nodiscard]] const std::map<int, WorkerState>& all() const { return workers_; }
  [[nodiscard]] std::vector<int> count_by_host() const;
  // "rank 3 on a", or "the new worker in slot 1 of a".
  [[nodiscard]] std::string describe(const WorkerState& worker) const;

 private:
  const HostTable& hosts_;
  Seconds grace_period_;
  Effects& effects_;
  std::map<int, WorkerState> workers_;
  std::map<std::pair<int, int>, WorkerState*> in_slot_;  // By host and local rank.
  int next_id_ = 0;
};

}  // namespace hvd
