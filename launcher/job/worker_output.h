// Takes the workers' output to the screen, to log files and to the job's history.
#pragma once

#include <unistd.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/history/history_writer.h"
#include "launcher/output/worker_logs.h"

namespace hvd {

// One instance serves all the attempts of a job. It must live as long as the event loop runs.
class WorkerOutput {
 public:
  // Where the launcher stands in its own two streams, if they are files.
  struct Offsets {
    off_t output = ::lseek(STDOUT_FILENO, 0, SEEK_CUR);
    off_t errors = ::lseek(STDERR_FILENO, 0, SEEK_CUR);
  };

  // A detached job has no `screen`, and a node that is not the launcher's has no `history`.
  // `on_closed` runs when nobody reads the screen any more.
  WorkerOutput(EventLoop& loop, const JobSpec& spec, HistoryWriter* history,
               std::unique_ptr<Screen> screen, Callback on_closed);

  // Call this first. It runs the loop, and throws if the log files' directory cannot be written.
  void open(const std::string& job_id);
  // Goes on after another launcher, whose first attempt had that many ranks.
  void resume(int first_size);
  void begin_attempt(int ranks);
  // Opens log files for that many ranks, unless they are open.
  void open_files(int ranks);
  // Empty `bytes` end the stream. `done` runs once they are written. The caller asks for more only
  // then, which puts backpressure on the worker.
  void write(WorkerStream source, std::string_view bytes, Callback done);
  // Calls back once the whole lines so far would outlive this process, as far as the disks allow.
  // A call replaces one that still waits.
  void when_stored(Callback callback);
  // Those just after the latest write() that is done.
  [[nodiscard]] const Offsets& screen_offsets() const { return screen_offsets_; }
  // Keeps what PyTorch's @record has written for the worker.
  void write_error(WorkerStream source, const std::string& json, const std::string& traceback);
  // Returns the last lines of the worker's standard error in this attempt, even hidden ones, or
  // of its recorded traceback.
  [[nodiscard]] std::vector<std::string> last_errors(int worker) const;
  // Drops the lines that last_errors() keeps for the worker.
  void forget(int worker);
  // Call this last. It waits for the log files.
  void close();

 private:
  void note_error(int error);

  EventLoop& loop_;
  const JobSpec& spec_;
  const JobSpec::Output& options_;
  HistoryWriter* history_;
  std::unique_ptr<Screen> screen_;
  Callback on_closed_;
  StreamMap<LineSplitter> streams_;
  std::optional<RankLogs> files_;
  std::optional<TorchrunLogs> torchrun_files_;
  std::map<int, std::string> stderr_tails_;
  std::map<int, std::string> tracebacks_;
  Offsets screen_offsets_;
  bool warned_ = false;
};

}  // namespace hvd
