// Keeps a running job's record up to date, and a copy of its output for `hvdrun logs`.
#pragma once

#include <string>

#include "config/job_spec.h"
#include "launcher/history/history_writer.h"
#include "launcher/history/record.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"

namespace hvd {

class JobRecorder {
 public:
  JobRecorder(EventLoop& loop, const JobSpec& spec, const std::string& id, bool detached);

  [[nodiscard]] const JobRecord& record() const { return record_; }
  HistoryWriter& history() { return history_; }
  // Waits until readers can see everything so far, and throws if they cannot.
  void require_record();
  // Waits in the same way for up to `timeout`, and ignores a failure.
  void await_record(std::chrono::duration<double> timeout) { history_.await_record(timeout); }

  // Adds an event to the record.
  void note(const std::string& kind, const std::string& text);
  void started(const Placement& placement);
  // Replaces the ranks with those of a new generation.
  void set_ranks(const Placement& placement);
  void exited(int rank, ExitStatus status);
  void lost(int rank);
  void stopping(const std::string& why);
  void restarting(const std::string& why);
  // Waits for the disk, but not for long.
  void finish(const Outcome& outcome);

 private:
  void note_problem(const std::string& problem);
  void save();
  void schedule_save();

  JobRecord record_;
  HistoryWriter history_;
  Timer timer_;
  bool save_scheduled_ = false;
  bool record_required_ = false;  // require_record() has succeeded.
  bool had_problem_ = false;
};

}  // namespace hvd
