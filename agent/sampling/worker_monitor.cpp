#include "agent/sampling/worker_monitor.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>

#include "common/strings.h"
#include "proto/debugging.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kWatchdogPeriod{500};
// A trace whose reader has gone ends after this long.
constexpr std::chrono::seconds kTraceTimeout{10};
constexpr double kDefaultWarningTime = 60;

// A poll needs no more than the longest wait, a join, and the last operation's name.
void shorten_for_poll(pb::WorkerSample& sample) {
  auto& pending = *sample.mutable_pending();
  std::array<bool, 2> has_one{};  // By whether it is a join.
  pending.erase(std::remove_if(pending.begin(), pending.end(),
                               [&](const pb::WorkerSample::Operation& each) {
                                 return std::exchange(has_one[each.name() == "join" ? 1 : 0], true);
                               }),
                pending.end());
  while (sample.recent_size() > 1) sample.mutable_recent()->RemoveLast();
  for (pb::WorkerSample::Operation& each : pending) each.clear_call();
}

}  // namespace

WorkerMonitor::WorkerMonitor(EventLoop& loop, std::function<void(pb::Event)> report)
    : loop_(loop),
      report_(std::move(report)),
      trace_timeout_(loop),
      watchdog_(loop),
      scope_(loop) {}

pb::Progress WorkerMonitor::forget(int worker) {
  stopping_.erase(worker);
  slow_to_exit_.erase(worker);
  const auto sampler = samplers_.extract(worker);
  return sampler ? sampler.mapped().progress() : pb::Progress();
}

void WorkerMonitor::configure(const Environment& environment) {
  const auto number = [&](const char* name) { return parse_real(value_of(environment, name)); };
  if (number("HOROVOD_STALL_CHECK_DISABLE").value_or(0) <= 0) {
    warning_time_ = number("HOROVOD_STALL_CHECK_TIME_SECONDS").value_or(kDefaultWarningTime);
    shutdown_time_ = number("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS").value_or(0);
    if (shutdown_time_ < warning_time_) shutdown_time_ = 0;
  }
  const std::string beside = std::filesystem::path(own_executable()).replace_filename("py-spy");
  py_spy_ = find_program(beside, {}).value_or(find_program("py-spy", environment).value_or(""));
  watchdog_.start(kWatchdogPeriod, [this] { check_for_stalls(); });
}

// The flight recorders are read at once, before a stall shutdown empties them.
void WorkerMonitor::sample_workers(const pb::SampleRequest& request) {
  const auto round = std::make_shared<Round>(Round{.stacks = request.stacks()});
  round->reply.set_round(request.round());
  for (const auto& [worker, sampler] : samplers_) {
    if (!request.workers().empty() && std::ranges::count(request.workers(), worker) == 0) continue;
    (*round->reply.add_workers() = sampler.take_sample(gpu_usage_)).set_worker(worker);
  }
  if (request.is_poll() && round->stacks == pb::SampleRequest::NONE) {
    refresh_gpu_usage();
    round->is_poll = true;
    return end(round);
  }
  if (round->stacks != pb::SampleRequest::NONE) stack_rounds_.push_back(round);
  if (round->stacks == pb::SampleRequest::NONE || stack_rounds_.size() == 1) begin(round);
}

void WorkerMonitor::trace_workers(const pb::TraceRequest& request, const std::string& name) {
  const int64_t now = flight_recorder::precise_now();
  pb::Event event;
  try {
    if (!trace_ || trace_->id() != request.id()) trace_.emplace(loop_, samplers_, name, request);
    *event.mutable_trace_reply() = trace_->answer(request);
  } catch (const Error& error) {
    // A trace must not end the job.
    event.mutable_trace_reply()->set_is_over(true);
    for (const int worker : request.workers()) {
      pb::TraceReply::Records& records = *event.mutable_trace_reply()->add_records();
      records.set_worker(worker);
      records.set_lines(
          cat(static_cast<char>(debugging::Record::warning), '\t', error.what(), '\n'));
    }
  }
  trace_timeout_.start(kTraceTimeout, [this] { trace_.reset(); });
  event.mutable_trace_reply()->set_round(request.round());
  event.mutable_trace_reply()->set_clock(now);
  report_(std::move(event));
}

void WorkerMonitor::hold_timeouts(bool is_held) {
  using Clock = std::chrono::steady_clock;
  held_until_ = is_held ? Clock::time_point::max() : Clock::now();
}

void WorkerMonitor::begin(const std::shared_ptr<Round>& round) {
  const pb::SampleRequest::Stacks stacks = round->stacks;
  for (pb::WorkerSample& sample : *round->reply.mutable_workers()) {
    const auto sampler = samplers_.find(sample.worker());
    if (sampler == samplers_.end()) continue;
    if (stacks == pb::SampleRequest::NONE && !sampler->second.python_state()) continue;
    PythonWorker worker = sampler->second.python();
    worker.py_spy = py_spy_;
    ++round->awaited;
    scope_.in_background(
        [worker, stacks] {
          if (stacks != pb::SampleRequest::NONE) return read_stacks(worker, stacks);
          start_measuring(worker);
          return pb::WorkerSample();
        },
        [this, round, &sample](const pb::WorkerSample& found) {
          sample.MergeFrom(found);
          if (--round->awaited == 0) end(round);
        });
  }
  if (round->awaited == 0) end(round);
}

void WorkerMonitor::end(const std::shared_ptr<Round>& round) {
  for (pb::WorkerSample& sample : *round->reply.mutable_workers()) {
    const auto sampler = samplers_.find(sample.worker());
    if (sampler != samplers_.end()) sampler->second.add_python_state(sample);
    if (round->is_poll) shorten_for_poll(sample);
  }
  pb::Event event;
  *event.mutable_sample_reply() = std::move(round->reply);
  report_(std::move(event));
  if (round->stacks == pb::SampleRequest::NONE) return;
  stack_rounds_.pop_front();
  if (!stack_rounds_.empty()) begin(std::shared_ptr(stack_rounds_.front()));
}

void WorkerMonitor::refresh_gpu_usage() {
  // A driver that hangs must not leave its last figures standing.
  if (std::exchange(is_reading_gpus_, true)) return gpu_usage_.clear();
  scope_.in_background(read_gpu_usage, [this](const GpuUsage& usage) {
    gpu_usage_ = usage;
    is_reading_gpus_ = false;
  });
}

// Each wait is reported once, as it passes each of the two times.
void WorkerMonitor::check_for_stalls() {
  watchdog_.start(kWatchdogPeriod, [this] { check_for_stalls(); });
  pb::Event stall;
  pb::Event restart;
  const std::map<int, double> earlier = std::exchange(waits_, {});
  const std::chrono::duration<double> since_hold = std::chrono::steady_clock::now() - held_until_;
  for (const auto& [worker, sampler] : samplers_) {
    const std::optional<PythonState> state = sampler.python_state();
    if (state && state->needs_restarts) restart.mutable_needs_restarts();
    if (state) report_if_slow_to_exit(worker, *state, since_hold.count());
    if (!state || state->sample.pending().empty()) continue;
    if (state->is_blocked && stopping_.contains(worker)) report_blocked(worker, *state);
    const double wait = waits_[worker] =
        std::min(state->sample.pending(0).age(), since_hold.count());
    const double before = earlier.contains(worker) ? earlier.at(worker) : 0;
    const auto has_passed = [&](double time) { return time > 0 && before < time && wait >= time; };
    if (has_passed(warning_time_)) stall.mutable_stalled();
    if (has_passed(shutdown_time_) || has_passed(state->timeout))
      stall.mutable_stalled()->set_fatal(true);
  }
  if (stall.has_stalled()) report_(std::move(stall));
  if (restart.has_needs_restarts()) report_(std::move(restart));
  if (stack_rounds_.empty()) return;
  pb::Event still_collecting;
  still_collecting.mutable_sample_reply();
  report_(std::move(still_collecting));
}

// No rank waits for one that is exiting, so no stall would show it. A worker may also be a shell
// script that goes on after its Python.
void WorkerMonitor::report_if_slow_to_exit(int worker, const PythonState& state,
                                           double since_hold) {
  const bool is_late = warning_time_ > 0 && std::min(state.exit_age, since_hold) >= warning_time_;
  if (!is_late || state.process <= 0 || ::kill(state.process, 0) != 0) return;
  if (!slow_to_exit_.insert(worker).second) return;
  pb::Event event;
  event.set_slow_exit(worker);
  report_(std::move(event));
}

void WorkerMonitor::report_blocked(int worker, const PythonState& state) {
  const pb::TorchCall& call = state.sample.pending(0).call();
  const bool is_point_to_point = call.sequence() == 0 && !call.peers().empty();
  pb::Event event;
  pb::Blocked& blocked = *event.mutable_blocked();
  blocked.set_worker(worker);
  blocked.set_size(state.sample.torch().size());
  *blocked.mutable_ranks() = is_point_to_point ? call.peers() : call.members();
  report_(std::move(event));
}

}  // namespace hvd
