#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "common/fd.h"
#include "proto/flight_recorder.h"
#include "proto/sample.pb.h"

namespace hvd {

// Samples one worker's flight recorder and state, without needing the worker's help.
class WorkerSampler {
 public:
  WorkerSampler();
  WorkerSampler(const WorkerSampler&) = delete;
  WorkerSampler& operator=(const WorkerSampler&) = delete;
  ~WorkerSampler();

  // Returns the descriptors that the worker needs, by the variable that is to hold each one's path.
  [[nodiscard]] std::map<std::string, int> files() const;
  // Closes those descriptors, now that `holder` has them under the same numbers.
  void transfer_files(pid_t holder);

  // The sample holds whatever stack has been written since the last request.
  [[nodiscard]] pb::WorkerSample take_sample() const;
  // Asks a Python worker for the stack of the thread that called init, which takes it a moment.
  // Returns false if the worker is not Python, has not called init, or is stopped.
  bool request_stack();

 private:
  // Returns the directory in /proc of that thread, or "" if it is gone.
  [[nodiscard]] std::string thread_directory() const;

  std::string label_;
  Fd recorder_file_;
  Fd stack_file_;
  std::string stack_path_;
  const flight_recorder::Buffer* recorder_;
};

}  // namespace hvd
