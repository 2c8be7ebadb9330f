#include "agent/worker_monitor.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPollPeriod{50};
constexpr int kMaxPolls = 20;

}  // namespace

WorkerMonitor::WorkerMonitor(EventLoop& loop, std::function<void(pb::Event)> report)
    : report_(std::move(report)), poll_(loop) {}

// The rings are read at once, before a stall shutdown can empty them. Stacks are added later.
void WorkerMonitor::sample_workers(const pb::SampleRequest& request) {
  pb::Event event;
  event.mutable_sample_reply()->set_round(request.round());
  for (const auto& [worker, sampler] : samplers_) {
    pb::WorkerSample& seen = *event.mutable_sample_reply()->add_workers() = sampler.take_sample();
    seen.set_worker(worker);
    seen.clear_stack();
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

// A stack is whole once it has stopped growing.
void WorkerMonitor::await_stacks(int polls_left) {
  bool whole = true;
  for (auto& [worker, stack] : stacks_) {
    const auto sampler = samplers_.find(worker);
    if (sampler == samplers_.end()) continue;
    const std::string before = std::exchange(stack, sampler->second.take_sample().stack());
    whole = whole && !stack.empty() && stack == before;
  }
  if (!whole && polls_left > 0) {
    return poll_.start(kPollPeriod, [this, polls_left] { await_stacks(polls_left - 1); });
  }
  for (pb::Event& event : std::exchange(awaiting_stacks_, {})) {
    for (pb::WorkerSample& seen : *event.mutable_sample_reply()->mutable_workers()) {
      seen.set_stack(stacks_[seen.worker()]);
    }
    report_(std::move(event));
  }
}

}  // namespace hvd
