// Reads what Python workers write: proto/python_state.h. A script can put anything in those files.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace hvd {

// What python/startup/_hvdrun/monitor.py has written last.
struct PythonState {
  pid_t process = 0;
  pid_t thread = 0;   // The thread that called init_process_group.
  pid_t monitor = 0;  // The thread that answers requests, unless it is 0.
  int answers = 0;
  double age = 0;  // Seconds since it was written.
  bool needs_restarts = false;
  double exit_age = 0;      // Seconds since the script and its threads ended, if they have.
  bool is_blocked = false;  // The main thread cannot go on until the first pending call ends.
  double timeout = 0;       // That call's, if hvdrun keeps it in PyTorch's place.
  pb::WorkerSample sample;  // It is empty unless the rank has called init_process_group.
  std::vector<pb::ProfileLine> profile;  // As of the last request for stacks.

  // For torch.distributed the monitor writes once a second, unless the process is stopped or a
  // thread holds the GIL.
  [[nodiscard]] bool is_stale() const { return monitor != 0 && sample.has_torch() && age > 3; }
};

// `now` is on the monotonic clock.
std::optional<PythonState> parse_python_state(const std::string& json, double now);

// Takes the JSON of py-spy or of the monitor, and returns nothing for any other text.
std::vector<pb::Stack> parse_stacks(const std::string& json);
// Takes what faulthandler writes. It lists the process's first thread last.
std::vector<pb::Stack> parse_dump(const std::string& text);

// Fills in why a worker has failed, from its error file and the end of its standard error.
void describe_error(const std::string& error_file, const std::string& last_errors,
                    pb::Exited& exited);

}  // namespace hvd
