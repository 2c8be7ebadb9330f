#include "launcher/monitor/status_collector.h"

#include "common/strings.h"
#include "launcher/monitor/stack_view.h"
#include "launcher/monitor/wait_graph.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Seconds = std::chrono::duration<double>;

// The timeout counts from the latest event of a host that owes a reply. The reply comes behind that
// host's other events, and those of thousands of hosts take longer than this to read.
constexpr Seconds kReplyTimeout{3};
constexpr Seconds kRateInterval{1};
// The status has a stall report after this long. Healthy workers are not signalled for stacks.
constexpr double kReportAfterSeconds = 5;
// A shorter wait means that the stall has ended since a worker reported it.
constexpr double kMinStallSeconds = 0.5;
// By then each worker has looked at its calls again.
constexpr Seconds kSecondLookDelay{1.2};

pb::SampleRequest with_main_stacks(bool wanted) {
  pb::SampleRequest request;
  if (wanted) request.set_stacks(pb::SampleRequest::MAIN);
  return request;
}

void add_usage(const RankSamples& samples, LiveView::Rank& rank) {
  const pb::Usage& usage = samples.latest->usage();
  rank.memory = usage.memory();
  if (usage.has_gpu()) rank.gpu = usage.gpu().busy();
  if (usage.has_gpu()) rank.gpu_memory = usage.gpu().memory();
  const double interval = samples.earlier ? samples.latest->clock() - samples.earlier->clock() : 0;
  if (interval <= 0 || !samples.earlier->has_usage()) return;
  rank.cpu = std::max(0.0, usage.cpu_seconds() - samples.earlier->usage().cpu_seconds()) / interval;
}

}  // namespace

StatusCollector::StatusCollector(EventLoop& loop, HostPool& pool, const Placement& placement,
                                 JobRecorder& recorder)
    : loop_(loop),
      pool_(pool),
      placement_(placement),
      recorder_(recorder),
      interval_(loop),
      second_look_(loop) {}

void StatusCollector::request_status(StatusCallback callback) {
  callbacks_.push_back(std::move(callback));
  if (callbacks_.size() > 1) return;
  collect(Samples(placement_.size()), {}, [this, start = Clock::now()](const Samples& first) {
    const bool stalls = longest_wait(first) + kRateInterval.count() >= kReportAfterSeconds ||
                        is_reported(first, start);
    interval_.start(kRateInterval, [this, first, stalls] {
      collect(first, with_main_stacks(stalls), [this, stalls](const Samples& both) {
        reply_to_all(view_of(both, stalls && longest_wait(both) >= kRateInterval.count()));
      });
    });
  });
}

void StatusCollector::request_stacks(const std::vector<int>& ranks, const std::vector<int>& workers,
                                     bool as_json, TextCallback callback) {
  pb::SampleRequest request;
  request.set_stacks(pb::SampleRequest::ALL);
  if (std::ssize(ranks) < placement_.size())
    request.mutable_workers()->Assign(workers.begin(), workers.end());
  const auto entry = stack_callbacks_.insert(stack_callbacks_.end(), std::move(callback));
  collect(Samples(placement_.size()), request,
          [this, ranks, as_json, entry](const Samples& samples) {
            (*entry)(stacks_text(samples, ranks, placement_, as_json));
            stack_callbacks_.erase(entry);
          });
}

void StatusCollector::poll(Samples last, std::function<void(Samples)> done) {
  pb::SampleRequest request;
  request.set_is_poll(true);
  collect(std::move(last), request, std::move(done));
}

void StatusCollector::poll_stacks(const std::vector<int>& workers,
                                  std::function<void(Samples)> done) {
  pb::SampleRequest request = with_main_stacks(true);
  request.mutable_workers()->Assign(workers.begin(), workers.end());
  collect(Samples(placement_.size()), request, std::move(done));
}

void StatusCollector::stalled(std::function<void(const std::string&)> on_report) {
  if (on_report) on_report_ = std::move(on_report);
  if (!std::exchange(reporting_, true)) look_at_stall(kMinStallSeconds, true);
}

void StatusCollector::look_at_stall(double min_seconds, bool may_look_again) {
  const auto on_samples = [=, this, start = Clock::now()](const Samples& samples) {
    const double wait = longest_wait(samples);
    if (may_look_again && wait >= min_seconds &&
        is_torch_stall_unexplained(samples, placement_, wait / 2)) {
      return second_look_.start(kSecondLookDelay, [this, wait] { look_at_stall(wait, false); });
    }
    reporting_ = false;
    const auto then = std::exchange(on_report_, nullptr);
    if (wait < min_seconds) return;
    const std::string report = stall_report(samples, placement_);
    if (!is_reported(samples, start)) {
      last_report_ = start;
      log_warning("the job is stalled: " + report);
      recorder_.note("stalled", report);
    }
    if (then) then(report);
  };
  collect(Samples(placement_.size()), with_main_stacks(true), on_samples);
}

void StatusCollector::on_host_event(int host) {
  for (auto& [number, round] : rounds_) {
    if (!round.awaited.contains(host)) continue;
    round.deadline.start(kReplyTimeout, [this, late = number] { end_round(late); });
  }
}

void StatusCollector::on_samples(int host, const pb::SampleReply& reply) {
  const auto poll = unanswered_polls_.find(host);
  if (poll != unanswered_polls_.end() && poll->second == reply.round())
    unanswered_polls_.erase(poll);
  const auto round = rounds_.find(reply.round());
  if (round == rounds_.end()) return;
  for (const pb::WorkerSample& sample : reply.workers()) {
    round->second.samples.at(sample.worker()).latest = sample;
  }
  stop_awaiting(reply.round(), host);
}

void StatusCollector::host_lost(int host) {
  unanswered_polls_.erase(host);
  for (auto next = rounds_.begin(); next != rounds_.end();) stop_awaiting((next++)->first, host);
}

void StatusCollector::close() {
  rounds_.clear();
  interval_.cancel();
  second_look_.cancel();
  reply_to_all(std::nullopt);
  for (const TextCallback& callback : std::exchange(stack_callbacks_, {})) callback(std::nullopt);
}

void StatusCollector::collect(Samples samples, pb::SampleRequest request,
                              std::function<void(Samples)> done) {
  // A late reply to an earlier generation's collector must not pass for one to this.
  static uint64_t last_round = 0;
  const uint64_t number = ++last_round;
  Round& round = rounds_.try_emplace(number, loop_).first->second;
  for (RankSamples& rank : samples) rank.earlier = std::exchange(rank.latest, std::nullopt);
  round.samples = std::move(samples);
  round.done = std::move(done);
  pb::Command command;
  request.set_round(number);
  *command.mutable_sample_request() = std::move(request);
  for (int host = 0; host < pool_.size(); ++host) {
    if (!pool_.connected(host)) continue;
    // A host without ranks may still be preparing, and has nothing to say to a poll.
    const bool is_poll = command.sample_request().is_poll();
    if (is_poll && (host >= std::ssize(placement_.ranks_on) || placement_.ranks_on[host].empty()))
      continue;
    round.awaited.insert(host);
    if (!is_poll || unanswered_polls_.try_emplace(host, number).second) pool_.send(host, command);
  }
  round.deadline.start(round.awaited.empty() ? Seconds::zero() : kReplyTimeout,
                       [this, number] { end_round(number); });
}

void StatusCollector::stop_awaiting(uint64_t number, int host) {
  std::set<int>& awaited = rounds_.at(number).awaited;
  awaited.erase(host);
  if (awaited.empty()) end_round(number);
}

void StatusCollector::end_round(uint64_t number) {
  const auto entry = rounds_.extract(number);
  Round& round = entry.mapped();
  for (const JobRecord::Rank& rank : recorder_.record().ranks) {
    RankSamples& samples = round.samples.at(rank.rank);
    const bool is_silent = round.awaited.contains(placement_.slots[rank.rank].host);
    samples.absence = rank.exit              ? rank.exit->text()
                      : rank.state == "lost" ? "was lost with its host"
                      : is_silent            ? "is on a host that does not answer"
                                             : "has not started";
  }
  round.done(std::move(round.samples));
}

// Returns whether the longest wait was under way at the last report.
bool StatusCollector::is_reported(const Samples& samples, Clock::time_point start) const {
  return last_report_ && start - Seconds(longest_wait(samples)) < *last_report_;
}

LiveView StatusCollector::view_of(const Samples& samples, bool with_report) const {
  LiveView view{.straggler = find_straggler(samples),
                .stall = with_report ? stall_report(samples, placement_) : ""};
  for (const RankSamples& each : samples) {
    const RankSummary summary = summarize(each);
    LiveView::Rank& rank = view.ranks.emplace_back(summary.state, summary.operation);
    if (each.latest && each.latest->has_usage()) add_usage(each, rank);
    if (!each.latest || each.latest->phase() == pb::WorkerSample::BEFORE_INIT) continue;
    const std::string& host = placement_.host_names[placement_.slots[view.ranks.size() - 1].host];
    for (const pb::WorkerSample::LinkFaults& faults : each.latest->link_faults()) {
      LiveView::LinkFaults& sum = view.link_faults[std::minmax(host, faults.host())];
      sum.reconnections += faults.reconnections();
      sum.corrupt_records += faults.corrupt_records();
    }
    rank.pid = each.latest->pid();
    rank.operations = each.latest->operations();
    if (const uint64_t steps = each.latest->progress().steps(); steps > 0) rank.steps = steps;
    rank.waiting = summary.waiting_fraction;
    if (summary.waiting_fraction) rank.rate = summary.operations_per_second;
  }
  return view;
}

void StatusCollector::reply_to_all(const std::optional<LiveView>& view) {
  for (const StatusCallback& callback : std::exchange(callbacks_, {})) callback(view);
}

}  // namespace hvd
