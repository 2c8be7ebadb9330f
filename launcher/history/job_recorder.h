// Keeps a running job's record up to date, and a copy of its output for `hvdrun logs`.
#pragma once

#include <string>

#include "config/job_spec.h"
#include "launcher/history/history_writer.h"
#include "launcher/history/record.h"
#include "launcher/policy/outcome.h"
#include "launcher/policy/placement.h"

namespace hvd {

JobRecord new_record(const JobSpec& spec, bool detached);

class JobRecorder {
 public:
  // The record is new, or else that of the job in `folder`, with this launcher's epoch.
  JobRecorder(EventLoop& loop, JobRecord record, const std::string& folder,
              const Callback& on_superseded);

  [[nodiscard]] const JobRecord& record() const { return record_; }
  HistoryWriter& history() { return history_; }
  // Waits until readers can see everything so far, and throws if they cannot.
  void require_record();
  // Waits in the same way for up to `timeout`, and ignores a failure.
  void await_record(std::chrono::duration<double> timeout) { history_.await_record(timeout); }

  // Writing is also how a launcher learns that it is superseded.
  void save();

  // The listener hears of each event from now on, when the record has it.
  void listen(std::function<void(const JobRecord::Event&)> listener) {
    listener_ = std::move(listener);
  }
  // Adds an event to the record.
  void note(const std::string& kind, const std::string& text);
  // The same, and shows it to the user.
  void announce(const std::string& kind, const std::string& text);
  // These are saved with the next change or heartbeat.
  void set_goodput(const Goodput& goodput, const std::vector<Incident>& incidents);
  // The job has the state "waiting" from the first call until the second.
  void waiting(const std::string& why);
  void starting();
  void started(const Placement& placement);
  void taken_over(const Placement& placement, const std::string& former_host);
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
  void schedule_save();

  JobRecord record_;
  HistoryWriter history_;
  Timer timer_;
  std::function<void(const JobRecord::Event&)> listener_;
  bool save_scheduled_ = false;
  bool record_required_ = false;  // require_record() has succeeded.
  bool had_problem_ = false;
};

}  // namespace hvd
