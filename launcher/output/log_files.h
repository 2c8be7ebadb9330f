// The files of --output-filename: rank.N/stdout and rank.N/stderr.
#pragma once

#include <string>
#include <string_view>

#include "launcher/output/line_writer.h"

namespace hvd {

class LogFiles {
 public:
  // Runs the loop until the directory is made, and throws if it cannot be. A disk that does not
  // answer is no error.
  LogFiles(EventLoop& loop, std::string directory);

  // Opens files for that many ranks, unless they are open.
  void open(int ranks);
  // `done` runs when the writer may go on.
  void append(int rank, bool is_stderr, std::string_view lines, Callback done);
  // Waits for the disk while it makes progress, and warns of what is not written.
  void close();

 private:
  void warn(const std::string& problem);

  std::string directory_;
  LineWriter writer_;
  int ranks_ = 0;
  size_t digits_ = 0;  // The width of the rank in the names of the folders.
  bool warned_ = false;
};

}  // namespace hvd
