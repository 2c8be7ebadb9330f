#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "agent/sampling/gpu_usage.h"
#include "agent/sampling/stack_reader.h"
#include "common/fd.h"
#include "proto/flight_recorder.h"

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
  // Closes those descriptors, now that the worker's subreaper has them under these numbers.
  void transfer_files(pid_t subreaper, const std::map<std::string, int>& numbers);

  // Samples Horovod's runtime, and what any worker uses.
  [[nodiscard]] pb::WorkerSample take_sample(const GpuUsage& gpus) const;
  [[nodiscard]] pb::Progress progress() const;
  // Its `process` and `thread` are those of now, and it has no `py_spy`.
  [[nodiscard]] PythonWorker python() const;
  [[nodiscard]] std::optional<PythonState> python_state() const {
    return read_python_state(python_);
  }
  // Adds what the worker's Python says of torch.distributed.
  void add_python_state(pb::WorkerSample& sample) const;

  [[nodiscard]] const flight_recorder::Buffer& recorder() const { return *recorder_; }
  void set_traced(bool is_traced) { recorder_->is_traced = is_traced; }

 private:
  std::string label_;
  std::map<std::string, Fd> files_;
  PythonWorker python_;
  flight_recorder::Buffer* recorder_;
};

}  // namespace hvd
