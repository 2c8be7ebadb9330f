// Answers the launcher's requests to sample this host's workers.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "agent/worker_sampler.h"
#include "common/event_loop.h"
#include "proto/control.pb.h"

namespace hvd {

class WorkerMonitor {
 public:
  WorkerMonitor(EventLoop& loop, std::function<void(pb::Event)> report);

  WorkerSampler& watch(int worker) { return samplers_[worker]; }
  void forget(int worker) { samplers_.erase(worker); }
  void sample_workers(const pb::SampleRequest& request);

 private:
  void await_stacks(int polls_left);

  std::function<void(pb::Event)> report_;
  std::map<int, WorkerSampler> samplers_;
  std::vector<pb::Event> awaiting_stacks_;
  std::map<int, std::string> stacks_;  // The last read of each stack that was requested.
  Timer poll_;
};

}  // namespace hvd
