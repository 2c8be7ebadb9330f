// Takes the workers' output to the screen, to log files and to the job's archive.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/fd.h"
#include "launcher/archive.h"
#include "launcher/screen.h"

namespace hvd {

// One serves all the attempts of a job. It must live as long as the event loop runs.
class Output {
 public:
  // A detached job has no `screen`. `on_closed` runs when nobody reads the screen any more.
  Output(EventLoop& loop, const JobSpec::Output& options, Archive& archive,
         std::unique_ptr<Screen> screen, Callback on_closed);

  void begin_attempt(int ranks);
  // Makes sure of log files for that many ranks.
  void open_files(int ranks);
  // Empty `bytes` end the stream. `done` runs once they are written: asking for more only then is
  // what slows a worker down to its reader's pace. `rank_now` decides whether they are shown.
  void write(Source source, int rank_now, std::string_view bytes, Callback done);
  // The last lines of the worker's standard error in this attempt, whether they were shown or not.
  [[nodiscard]] std::vector<std::string> last_errors(int worker) const;
  // Nobody will ask for those any more.
  void forget(int worker) { error_ends_.erase(worker); }

 private:
  struct LogFile {
    std::string path;
    Fd held;  // Unless descriptors are scarce.
  };

  void write_log(const std::shared_ptr<LogFile>& file, const std::string& lines);
  void note_error(int error, const std::string& where);

  EventLoop& loop_;
  JobSpec::Output options_;
  Archive& archive_;
  std::unique_ptr<Screen> screen_;
  Callback on_closed_;
  std::map<Source, LineCutter> streams_;
  // By rank, then by Source::is_stderr. They are shared with the writes that are still queued.
  std::vector<std::array<std::shared_ptr<LogFile>, 2>> files_;
  size_t digits_ = 0;  // In the names of their folders.
  std::map<int, std::string> error_ends_;
  bool warned_ = false;
};

}  // namespace hvd
