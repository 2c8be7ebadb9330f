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

// One serves all the attempts of a job. It must live as long as the event loop runs.
class WorkerOutput {
 public:
  // A detached job has no `screen`. `on_closed` runs when nobody reads the screen any more.
  WorkerOutput(EventLoop& loop, const JobSpec::Output& options, HistoryWriter& history,
               std::unique_ptr<Screen> screen, Callback on_closed);

  // Comes first. It runs the loop, and throws if the log files' directory cannot be written.
  void open();
  void begin_attempt(int ranks);
  // Makes sure of log files for that many ranks.
  void open_files(int ranks);
  // Empty `bytes` end the stream. `done` runs once they are written: asking for more only then is
  // what slows a worker down to its reader's pace.
  void write(Source source, std::string_view bytes, Callback done);
  // The last lines of the worker's standard error in this attempt, whether they were shown or not.
  [[nodiscard]] std::vector<std::string> last_errors(int worker) const;
  // Nobody will ask for those any more.
  void forget(int worker) { error_ends_.erase(worker); }
  // Comes last, and waits for the log files.
  void close();

 private:
  void note_error(int error);

  EventLoop& loop_;
  JobSpec::Output options_;
  HistoryWriter& history_;
  std::unique_ptr<Screen> screen_;
  Callback on_closed_;
  std::map<Source, LineSplitter> streams_;
  std::optional<LogFiles> files_;
  std::map<int, std::string> error_ends_;
  bool warned_ = false;
};

}  // namespace hvd
