// Answers the launcher's requests to sample this host's workers. It is also the watchdog of those
// that use torch.distributed, which have no runtime of ours to report their stalls.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "agent/sampling/trace_recorder.h"
#include "agent/sampling/worker_sampler.h"
#include "common/callback_scope.h"
#include "proto/control.pb.h"

namespace hvd {

class WorkerMonitor {
 public:
  WorkerMonitor(EventLoop& loop, std::function<void(pb::Event)> report);

  // Takes the stall times and the PATH from the workers' variables.
  void configure(const Environment& environment);
  WorkerSampler& watch(int worker) { return samplers_[worker]; }
  // Returns how far the worker has come.
  pb::Progress forget(int worker);
  // From now on, the launcher hears whenever the worker's main thread waits for other ranks.
  void report_if_blocked(int worker) { stopping_.insert(worker); }
  void sample_workers(const pb::SampleRequest& request);
  // `name` is the start of the name of the trace's socket.
  void trace_workers(const pb::TraceRequest& request, const std::string& name);
  // Every wait counts from the end of the hold at the earliest.
  void hold_timeouts(bool is_held);

 private:
  struct Round {
    pb::SampleRequest::Stacks stacks = pb::SampleRequest::NONE;
    pb::SampleReply reply;
    bool is_poll = false;
    int awaited = 0;
  };

  void begin(const std::shared_ptr<Round>& round);
  void end(const std::shared_ptr<Round>& round);
  void refresh_gpu_usage();
  void check_for_stalls();
  void report_if_slow_to_exit(int worker, const PythonState& state, double since_hold);
  void report_blocked(int worker, const PythonState& state);

  EventLoop& loop_;
  std::function<void(pb::Event)> report_;
  std::map<int, WorkerSampler> samplers_;
  std::deque<std::shared_ptr<Round>> stack_rounds_;  // Only the first is under way.
  std::string py_spy_;
  double warning_time_ = 0;  // Zero is never, for both.
  double shutdown_time_ = 0;
  std::map<int, double> waits_;  // By worker: its longest wait at the last check.
  std::set<int> stopping_;
  std::set<int> slow_to_exit_;  // Those that have been reported.
  GpuUsage gpu_usage_;          // As of the last poll.
  bool is_reading_gpus_ = false;
  std::chrono::steady_clock::time_point held_until_;
  std::optional<TraceRecorder> trace_;
  Timer trace_timeout_;
  Timer watchdog_;
  CallbackScope scope_;
};

}  // namespace hvd
