#include "agent/worker_monitor.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPollPeriod{50};
constexpr int kMaxPolls = 20;

}  // namespace

WorkerMonitor::WorkerMonitor(EventLoop& loop, std::function<void(pb::Event)> report)
    : report_(std::move(report)), poll_(loop) {}

// The flight recorders are read at once, before a stall shutdown empties them. Stacks come later.
void WorkerMonitor::sample_workers(const pb::SampleRequest& request) {
  pb::Event event;
  event.mutable_sample_reply()->set_round(request.round());
  for (const auto& [worker, sampler] : samplers_) {
    pb::WorkerSample& sample = *event.mutable_sample_reply()->add_workers() = sampler.take_sample();
    sample.set_worker(worker);
    sample.clear_stack();
  }
  if (!request.stacks()) return report_(std::move(event));
  awaiting_stacks_.push_back(std::move(event));
  if (awaiting_stacks_.size() > 1) return;
  stacks_.clear();
  for (auto& [worker, sampler] : samplers_) {
    if (sampler.request_stack()) stacks_[worker] = "";
  }
  await_stacks(kMaxPolls);
}

// A stack is complete once it has stopped growing.
void WorkerMonitor::await_stacks(int polls_left) {
  bool complete = true;
  for (auto& [worker, stack] : stacks_) {
    const auto sampler = samplers_.find(worker);
    if (sampler == samplers_.end()) continue;
    const std::string before = std::exchange(stack, sampler->second.take_sample().stack());
    complete = complete && !stack.empty() && stack == before;
  }
  if (!complete && polls_left > 0) {
    return poll_.start(kPollPeriod, [this, polls_left] { await_stacks(polls_left - 1); });
  }
  for (pb::Event& event : std::exchange(awaiting_stacks_, {})) {
    for (pb::WorkerSample& sample : *event.mutable_sample_reply()->mutable_workers()) {
      sample.set_stack(stacks_[sample.worker()]);
    }
    report_(std::move(event));
  }
}

}  // namespace hvd
