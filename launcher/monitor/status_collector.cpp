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

Examiner::Examiner(EventLoop& loop, Cluster& cluster, const Placement& placement,
                   Recorder& recorder)
    : loop_(loop), cluster_(cluster), placement_(placement), recorder_(recorder), interval_(loop) {}

void Examiner::look(Asker asker) {
  askers_.push_back(std::move(asker));
  if (askers_.size() > 1) return;
  gather(Sightings(placement_.size()), false, [this, asked = Clock::now()](const Sightings& first) {
    const bool stalls =
        longest_wait(first) + kRateInterval.count() >= kLongWait || is_reported(first, asked);
    interval_.start(kRateInterval, [this, first, stalls] {
      gather(first, stalls, [this, stalls](const Sightings& both) {
        answer_all(view_of(both, stalls && longest_wait(both) >= kRateInterval.count()));
      });
    });
  });
}

void Examiner::stalled() {
  if (std::exchange(reporting_, true)) return;
  gather(Sightings(placement_.size()), true,
         [this, asked = Clock::now()](const Sightings& sightings) {
           reporting_ = false;
           if (longest_wait(sightings) < kShortWait || is_reported(sightings, asked)) return;
           last_report_ = asked;
           const std::string report = stall_report(sightings, placement_);
           log_warning("the job is stalled: " + report);
           recorder_.note("stalled", report);
         });
}

void Examiner::heard(int host) {
  for (auto& [number, round] : rounds_) {
    if (!round.awaited.contains(host)) continue;
    round.deadline.start(kTimeToAnswer, [this, late = number] { end_round(late); });
  }
}

void Examiner::observed(int host, const pb::Observed& answer) {
  const auto round = rounds_.find(answer.round());
  if (round == rounds_.end()) return;
  for (const pb::Observation& seen : answer.workers()) {
    round->second.sightings.at(seen.worker()).latest = seen;
  }
  settle(answer.round(), host);
}

void Examiner::host_lost(int host) {
  for (auto next = rounds_.begin(); next != rounds_.end();) settle((next++)->first, host);
}

void Examiner::close() {
  rounds_.clear();
  interval_.cancel();
  answer_all(std::nullopt);
}

void Examiner::gather(Sightings sightings, bool with_stacks, std::function<void(Sightings)> done) {
  const uint64_t number = ++last_round_;
  Round& round = rounds_.try_emplace(number, loop_).first->second;
  for (Sighting& rank : sightings) rank.earlier = std::exchange(rank.latest, std::nullopt);
  round.sightings = std::move(sightings);
  round.done = std::move(done);
  pb::Command command;
  command.mutable_observe()->set_round(number);
  command.mutable_observe()->set_stacks(with_stacks);
  for (int host = 0; host < cluster_.size(); ++host) {
    if (cluster_.connected(host)) round.awaited.insert(host);
    cluster_.send(host, command);
  }
  round.deadline.start(round.awaited.empty() ? Seconds::zero() : kTimeToAnswer,
                       [this, number] { end_round(number); });
}

void Examiner::settle(uint64_t number, int host) {
  std::set<int>& awaited = rounds_.at(number).awaited;
  awaited.erase(host);
  if (awaited.empty()) end_round(number);
}

void Examiner::end_round(uint64_t number) {
  const auto entry = rounds_.extract(number);
  Round& round = entry.mapped();
  for (const JobRecord::Rank& rank : recorder_.record().ranks) {
    Sighting& sighting = round.sightings.at(rank.rank);
    const bool is_silent = round.awaited.contains(placement_.seats[rank.rank].host);
    sighting.absence = rank.exit              ? rank.exit->text()
                       : rank.state == "lost" ? "was lost with its host"
                       : is_silent            ? "is on a host that does not answer"
                                              : "has not started";
  }
  round.done(std::move(round.sightings));
}

// Whether the longest wait was under way at the last report.
bool Examiner::is_reported(const Sightings& sightings, Moment asked) const {
  return last_report_ && asked - Seconds(longest_wait(sightings)) < *last_report_;
}

LiveView Examiner::view_of(const Sightings& sightings, bool with_report) const {
  LiveView view{.straggler = find_straggler(sightings),
                .stall = with_report ? stall_report(sightings, placement_) : ""};
  for (const Sighting& sighting : sightings) {
    const RankSummary summary = summarize(sighting);
    LiveView::Rank& rank = view.ranks.emplace_back(summary.state, summary.operation);
    if (!sighting.latest || sighting.latest->phase() == pb::Observation::BEFORE_INIT) continue;
    rank.pid = sighting.latest->pid();
    rank.operations = sighting.latest->operations();
    rank.waiting = summary.waiting_share;
    if (summary.waiting_share) rank.rate = summary.operations_per_second;
  }
  return view;
}

void Examiner::answer_all(const std::optional<LiveView>& view) {
  for (const Asker& asker : std::exchange(askers_, {})) asker(view);
}

}  // namespace hvd
