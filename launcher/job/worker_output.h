// Takes the workers' output to the screen, to log files and to the job's history.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/history/history_writer.h"
#include "launcher/output/log_files.h"
#include "launcher/output/screen.h"

namespace hvd {

// One instance serves all the attempts of a job. It must live as long as the event loop runs.
class WorkerOutput {
 public:
  // A detached job has no `screen`. `on_closed` runs when nobody reads the screen any more.
  WorkerOutput(EventLoop& loop, const JobSpec::Output& options, HistoryWriter& history,
               std::unique_ptr<Screen> screen, Callback on_closed);

  // Call this first. It runs the loop, and throws if the log files' directory cannot be written.
  void open();
  void begin_attempt(int ranks);
  // Opens log files for that many ranks, unless they are open.
  void open_files(int ranks);
  // Empty `bytes` end the stream. `done` runs once they are written. The caller asks for more only
  // then, which puts backpressure on the worker.
  void write(WorkerStream source, std::string_view bytes, Callback done);
  // Returns the last lines of the worker's standard error in this attempt, even hidden ones.
  [[nodiscard]] std::vector<std::string> last_errors(int worker) const;
  // Drops the lines that last_errors() keeps for the worker.
  void forget(int worker) { stderr_tails_.erase(worker); }
  // Call this last. It waits for the log files.
  void close();

 private:
  void note_error(int error);

  EventLoop& loop_;
  JobSpec::Output options_;
  HistoryWriter& history_;
  std::unique_ptr<Screen> screen_;
  Callback on_closed_;
  std::map<WorkerStream, LineSplitter> streams_;
  std::optional<LogFiles> files_;
  std::map<int, std::string> stderr_tails_;
  bool warned_ = false;
};

}  // namespace hvd
