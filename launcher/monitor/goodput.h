// Divides a job's time, and gives each incident its cost. It is handed events and their times.
//
// A job is a sequence of runs. Each starts or recovers, then trains, and is then interrupted. The
// latest is divided anew whenever it is asked for, because its first step, its last checkpoint and
// the start of a stall all become known some time after they happen.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "launcher/history/record.h"

namespace hvd {

class GoodputAccount {
 public:
  // It goes on from what the record has, which for a new job is nothing.
  explicit GoodputAccount(const JobRecord& record);

  // The time since the last of these calls, or since the start, was spent in a queue.
  void waited_until(double time);
  // Training begins with the first step. Where no steps are seen, it begins when all ranks are
  // through their init, and for a program that has none, when the workers start.
  void workers_started(double time);
  void init_began();
  void init_ended(double time);
  void stepped(double time_of_first);
  void saved(double time);

  // The run's training ends with the first of these calls.
  void interrupt(double time, bool discards_work);
  [[nodiscard]] bool is_interrupted() const { return run_.end < kNone; }
  // Begins the next run. `kind` is "failure" or "resize".
  void restart(double now, const std::string& kind, const std::string& cause);
  // The job has ended, and `failure` says why if that was one.
  void finish(double now, const std::optional<std::string>& failure);

  // A stall or a straggler goes on until it is closed. There is at most one of each kind.
  Incident& open(const std::string& kind, double since);
  [[nodiscard]] Incident* find_open(std::string_view kind);
  void close(std::string_view kind, double time);

  // Brings the ongoing incidents up to `now`.
  Goodput update(double now);
  [[nodiscard]] const std::vector<Incident>& incidents() const { return incidents_; }

 private:
  static constexpr double kNone = std::numeric_limits<double>::infinity();

  struct Run {
    double begin = 0;
    bool is_recovery = false;
    double workers_started = kNone;
    bool has_init = false;
    double init_ended = kNone;
    double first_step = kNone;
    double saved = 0;
    double inherited_since = kNone;  // When its training began under an earlier launcher.
    double end = kNone;
    bool discards_work = false;
    std::vector<std::pair<double, double>> stalls;  // Those that have ended.
  };

  [[nodiscard]] double training_begins(double now, bool is_over) const;
  [[nodiscard]] double stalled_between(double from, double to);
  [[nodiscard]] double inherited_loss() const;
  // Adds the run, up to `now` or to its interruption.
  Goodput with_run(double now, bool is_over);
  void end_run(double now, const std::string& kind, const std::string& cause);

  Goodput earlier_;  // Up to the run's begin.
  std::vector<Incident> incidents_;
  Run run_;
  bool has_steps_ = false;
};

}  // namespace hvd
