// --queue: a job that waits for its slots on standing agents.
#pragma once

#include <vector>

#include "launcher/history/job_recorder.h"
#include "launcher/hosts/host_pool.h"
#include "launcher/hosts/queue_place.h"

namespace hvd {

class Queueing {
 public:
  // `on_waiting` is called whenever the job has said why it waits.
  Queueing(EventLoop& loop, const JobSpec& spec, JobRecorder& recorder, HostPool& idle_agents,
           Callback on_waiting);

  // Runs the loop until the idle pool has agents with the slots for an attempt, and throws if it
  // cannot get them. The agents that it had are dismissed first: two jobs that kept some slots
  // while they waited for others could wait for each other.
  // Returns whether the job has had to wait, and so has the state "waiting".
  bool await_slots(const HostPool::Resumption& resumption);

 private:
  void dismiss_idle_agents();
  [[nodiscard]] JobSpec reserving_spec(const std::vector<Host>& hosts) const;
  bool reserve(const JobSpec& spec, const HostPool::Resumption& resumption);

  EventLoop& loop_;
  const JobSpec& spec_;
  JobRecorder& recorder_;
  HostPool& idle_agents_;
  Callback on_waiting_;
  QueuePlace place_;
  bool was_accepted_ = false;  // The hosts have had the job in their queues.
};

}  // namespace hvd
