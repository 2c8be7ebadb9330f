// The workers' log files, in horovodrun's layout and in torchrun's.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "launcher/output/log_files.h"
#include "launcher/output/screen.h"

namespace hvd {

// The files of --output-filename: rank.N/stdout and rank.N/stderr, through all attempts.
class RankLogs {
 public:
  RankLogs(EventLoop& loop, const std::string& directory) : files_(loop, directory, false) {}

  // Opens files for that many ranks, unless they are open.
  void open(int ranks);
  // Goes on with the files of another launcher, which began with that many ranks.
  void resume(int first_size);
  void append(WorkerStream source, std::string_view lines, Callback done);
  void when_written(Callback callback) { files_.when_written(std::move(callback)); }
  void close() { files_.close(); }

 private:
  [[nodiscard]] std::string name_of(int rank, bool is_stderr) const;

  LogFiles files_;
  int ranks_ = 0;
  size_t digits_ = 0;  // The width of the rank in the names of the folders.
};

// The files of --log-dir: RUN_RANDOM/attempt_N/LOCAL_RANK/stdout.log, stderr.log and error.json.
class TorchrunLogs {
 public:
  static bool are_wanted(const JobSpec::Output& options);

  TorchrunLogs(EventLoop& loop, const JobSpec& spec, const std::string& job_id);

  void begin_attempt() { ++attempt_; }
  // Empty `bytes` end the stream. `done` runs at once for a stream that has no file.
  void write(WorkerStream source, std::string_view bytes, Callback done);
  void write_error(WorkerStream source, const std::string& json);
  void when_written(Callback callback) { files_.when_written(std::move(callback)); }
  void close() { files_.close(); }

 private:
  [[nodiscard]] std::string folder_of(WorkerStream source) const;

  const JobSpec& spec_;
  LogFiles files_;
  int attempt_ = -1;
  StreamMap<LineSplitter> streams_;
};

}  // namespace hvd
