#include "launcher/monitor/status_collector.h"

#include "common/strings.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// From the latest word of a host that owes an answer: it comes behind that host's other events, and
// those of thousands of hosts take longer than this to read.
constexpr Seconds kTimeToAnswer{3};
constexpr Seconds kRateInterval{1};
// From this wait on, the status has the report. Healthy workers are not signalled for stacks.
constexpr double kLongWait = 5;
// Below this, the stall has ended since a worker spoke of it.
constexpr double kShortWait = 0.5;

}  // namespace

StatusCollector::StatusCollector(EventLoop& loop, Cluster& cluster, const Placement& placement,
                                 JobRecorder& recorder)
    : loop_(loop), cluster_(cluster), placement_(placement), recorder_(recorder), interval_(loop) {}

void StatusCollector::request_status(StatusCallback callback) {
  callbacks_.push_back(std::move(callback));
  if (callbacks_.size() > 1) return;
  gather(Samples(placement_.size()), false, [this, asked = Clock::now()](const Samples& first) {
    const bool stalls =
        longest_wait(first) + kRateInterval.count() >= kLongWait || is_reported(first, asked);
    interval_.start(kRateInterval, [this, first, stalls] {
      gather(first, stalls, [this, stalls](const Samples& both) {
        answer_all(view_of(both, stalls && longest_wait(both) >= kRateInterval.count()));
      });
    });
  });
}

void StatusCollector::stalled() {
  if (std::exchange(reporting_, true)) return;
  gather(Samples(placement_.size()), true, [this, asked = Clock::now()](const Samples& samples) {
    reporting_ = false;
    if (longest_wait(samples) < kShortWait || is_reported(samples, asked)) return;
    last_report_ = asked;
    const std::string report = stall_report(samples, placement_);
    log_warning("the job is stalled: " + report);
    recorder_.note("stalled", report);
  });
}

void StatusCollector::on_host_event(int host) {
  for (auto& [number, round] : rounds_) {
    if (!round.awaited.contains(host)) continue;
    round.deadline.start(kTimeToAnswer, [this, late = number] { end_round(late); });
  }
}

void StatusCollector::on_samples(int host, const pb::SampleReply& answer) {
  const auto round = rounds_.find(answer.round());
  if (round == rounds_.end()) return;
  for (const pb::WorkerSample& seen : answer.workers()) {
    round->second.samples.at(seen.worker()).latest = seen;
  }
  settle(answer.round(), host);
}

void StatusCollector::host_lost(int host) {
  for (auto next = rounds_.begin(); next != rounds_.end();) settle((next++)->first, host);
}

void StatusCollector::close() {
  rounds_.clear();
  interval_.cancel();
  answer_all(std::nullopt);
}

void StatusCollector::gather(Samples samples, bool with_stacks, std::function<void(Samples)> done) {
  const uint64_t number = ++last_round_;
  Round& round = rounds_.try_emplace(number, loop_).first->second;
  for (RankSamples& rank : samples) rank.earlier = std::exchange(rank.latest, std::nullopt);
  round.samples = std::move(samples);
  round.done = std::move(done);
  pb::Command command;
  command.mutable_sample_request()->set_round(number);
  command.mutable_sample_request()->set_stacks(with_stacks);
  for (int host = 0; host < cluster_.size(); ++host) {
    if (cluster_.connected(host)) round.awaited.insert(host);
    cluster_.send(host, command);
  }
  round.deadline.start(round.awaited.empty() ? Seconds::zero() : kTimeToAnswer,
                       [this, number] { end_round(number); });
}

void StatusCollector::settle(uint64_t number, int host) {
  std::set<int>& awaited = rounds_.at(number).awaited;
  awaited.erase(host);
  if (awaited.empty()) end_round(number);
}

void StatusCollector::end_round(uint64_t number) {
  const auto entry = rounds_.extract(number);
  Round& round = entry.mapped();
  for (const JobRecord::Rank& rank : recorder_.record().ranks) {
    RankSamples& sample = round.samples.at(rank.rank);
    const bool is_silent = round.awaited.contains(placement_.seats[rank.rank].host);
    sample.absence = rank.exit              ? rank.exit->text()
                     : rank.state == "lost" ? "was lost with its host"
                     : is_silent            ? "is on a host that does not answer"
                                            : "has not started";
  }
  round.done(std::move(round.samples));
}

// Whether the longest wait was under way at the last report.
bool StatusCollector::is_reported(const Samples& samples, Moment asked) const {
  return last_report_ && asked - Seconds(longest_wait(samples)) < *last_report_;
}

LiveView StatusCollector::view_of(const Samples& samples, bool with_report) const {
  LiveView view{.straggler = find_straggler(samples),
                .stall = with_report ? stall_report(samples, placement_) : ""};
  for (const RankSamples& sample : samples) {
    const RankSummary summary = summarize(sample);
    LiveView::Rank& rank = view.ranks.emplace_back(summary.state, summary.operation);
    if (!sample.latest || sample.latest->phase() == pb::WorkerSample::BEFORE_INIT) continue;
    rank.pid = sample.latest->pid();
    rank.operations = sample.latest->operations();
    rank.waiting = summary.waiting_share;
    if (summary.waiting_share) rank.rate = summary.operations_per_second;
  }
  return view;
}

void StatusCollector::answer_all(const std::optional<LiveView>& view) {
  for (const StatusCallback& callback : std::exchange(callbacks_, {})) callback(view);
}

}  // namespace hvd
