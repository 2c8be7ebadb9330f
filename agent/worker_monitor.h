// Answers the launcher's requests to observe this host's workers.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "agent/worker_sampler.h"
#include "common/event_loop.h"
#include "proto/control.pb.h"

namespace hvd {

class Lookout {
 public:
  Lookout(EventLoop& loop, std::function<void(pb::Event)> report);

  Observer& watch(int worker) { return observers_[worker]; }
  void forget(int worker) { observers_.erase(worker); }
  void observe(const pb::Observe& request);

 private:
  void await_stacks(int polls_left);

  std::function<void(pb::Event)> report_;
  std::map<int, Observer> observers_;
  std::vector<pb::Event> awaiting_stacks_;
  std::map<int, std::string> stacks_;  // Of the workers that were asked, as last read.
  Timer poll_;
};

}  // namespace hvd
