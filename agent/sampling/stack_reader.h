// Asks a worker's Python for its state and stacks. Each process is read by the first way that
// works:
//
// 1. The monitor's thread, where there is one. It needs the GIL.
// 2. py-spy, which does not pause the process, and reads a stopped one. It needs the right to
// trace.
// 3. faulthandler, by a signal. While a thread keeps the GIL, that goes to the monitor's thread, so
//    that no call of the script's is interrupted.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>

#include "agent/sampling/python_state.h"

namespace hvd {

// All that is needed to read one worker, on any thread.
struct PythonWorker {
  pid_t subreaper = 0;
  std::string state_path;
  std::string stack_path;
  std::string py_spy;  // The path of that program, if there is one.
  pid_t process = 0;   // This process and thread have called hvd.init(), unless they are 0.
  pid_t thread = 0;
};

std::optional<PythonState> read_python_state(const PythonWorker& worker);

// Returns whether the monitor has been sent the request. It does not wait for an answer.
bool start_tracing(const PythonWorker& worker);

// These two block, for a few seconds at most. Only one read_stacks() may run for a worker.
// Has the monitor write its state, and measure how much the rank waits.
void start_measuring(const PythonWorker& worker);
// Returns a sample that has only `profile`, and `stacks` or `stack_problem`.
pb::WorkerSample read_stacks(const PythonWorker& worker, pb::SampleRequest::Stacks which);

}  // namespace hvd
