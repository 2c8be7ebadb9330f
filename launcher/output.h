// Takes the workers' output to the launcher's own streams, and to log files.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/event_loop.h"
#include "common/fd.h"
#include "config/job_spec.h"
#include "launcher/lines.h"

namespace hvd {

class Output {
 public:
  // `on_closed` runs when nobody reads our standard output or error any more.
  Output(EventLoop& loop, const JobSpec::Output& options, int ranks, Callback on_closed);

  // Empty `bytes` end the stream. `done` runs once they are written: asking for more only then is
  // what slows a worker down to its reader's pace.
  void write(int rank, bool is_stderr, std::string_view bytes, Callback done);
  // Ends both streams, for a rank whose agent cannot.
  void finish(int rank);

 private:
  struct Stream {
    LineCutter lines;
    std::shared_ptr<Fd> file;  // Shared with the writes that are still queued.
  };

  void note_error(int error, const std::string& where);

  EventLoop& loop_;
  JobSpec::Output options_;
  Callback on_closed_;
  std::vector<std::array<Stream, 2>> streams_;
  bool warned_ = false;
};

}  // namespace hvd
