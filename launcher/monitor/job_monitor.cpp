#include "launcher/monitor/job_monitor.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/strings.h"
#include "launcher/monitor/rank_groups.h"
#include "launcher/monitor/stack_view.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr double kPollSeconds = 2;
// A larger job is polled less often, so that the launcher's work for it stays the same.
constexpr double kRanksPerSecond = 512;
// A wait is a stall once it is this long, and as long as this many steps.
constexpr double kMinStallSeconds = 5;
constexpr double kMinStallSteps = 3;
constexpr size_t kMaxReportBytes = 3000;
constexpr double kSeriesBytesPerSecond = 4096;

// A rate over whole steps does not jump with the number of them that fall into a poll.
std::optional<double> step_rate(const RankSamples& rank, std::optional<double> last_rate) {
  const pb::Progress& latest = rank.latest->progress();
  const pb::Progress& earlier = rank.earlier->progress();
  if (latest.steps() == 0) return std::nullopt;
  if (latest.steps() <= earlier.steps()) {
    return last_rate && *last_rate * latest.last_step_age() < kMinStallSteps ? *last_rate : 0;
  }
  const double between = rank.latest->clock() - rank.earlier->clock();
  const auto steps = static_cast<double>(latest.steps() - earlier.steps());
  const double seconds = between - latest.last_step_age() + earlier.last_step_age();
  // Several steps after a pause have all been taken since the last poll.
  const bool is_resumed = earlier.steps() == 0 || (steps > 1 && earlier.last_step_age() > between);
  return steps / std::max(is_resumed ? between : seconds, 1e-3);
}

Series::Interval interval_of(const LiveView& view, double from, double to) {
  Series::Interval interval{.from = from, .to = to};
  for (const LiveView::Rank& rank : view.ranks) {
    const std::array<std::optional<double>, Series::kMeasures> values = rank.measures();
    for (size_t measure = 0; measure < values.size(); ++measure) {
      interval.values[measure].push_back(
          static_cast<float>(values[measure].value_or(std::numeric_limits<double>::quiet_NaN())));
    }
  }
  return interval;
}

// A report's first line has the wait, and an indented second line has the ranks to blame.
std::string cause_of_stall(const std::string& report, std::span<const RankSamples> ranks) {
  const std::vector<std::string> lines = split(report, '\n');
  if (lines.size() < 2 || !lines[1].starts_with(' ')) return lines[0];
  std::string cause(trim(lines[1]));
  // Horovod's report has the script's line only in its stacks.
  const size_t end = cause.find("; last finished");
  if (end == std::string::npos || !cause.starts_with("rank")) return cause;
  const size_t rank = std::strtoul(&cause[cause.find(' ')], nullptr, 10);
  return cause.substr(0, end) + user_line(ranks[rank].latest.value_or(pb::WorkerSample()));
}

}  // namespace

JobMonitor::JobMonitor(EventLoop& loop, JobRecorder& recorder, double straggler_time,
                       std::string_view series)
    : recorder_(recorder),
      slice_seconds_(straggler_time / (StragglerDetector::kSlices + 1)),
      account_(recorder.record()),
      series_(series),
      timer_(loop) {
  tick();
}

double JobMonitor::period() const {
  const double wanted =
      slice_seconds_ > 0 ? std::clamp(slice_seconds_, 0.5, kPollSeconds) : kPollSeconds;
  return std::max(wanted, static_cast<double>(generation_.workers.size()) / kRanksPerSecond);
}

JobMonitor::OnSamples JobMonitor::while_watching(OnSamples callback) {
  return [this, ended = ended_watches_, callback = std::move(callback)](const Samples& samples) {
    if (ended == ended_watches_) callback(samples);
  };
}

void JobMonitor::watch(Generation generation) {
  unwatch();
  generation_ = std::move(generation);
  samples_.resize(generation_.workers.size());
  account_.workers_started(wall_time());
}

void JobMonitor::unwatch() {
  ++ended_watches_;
  generation_ = {};
  is_polling_ = false;
  samples_.clear();
  slice_.clear();
  latest_.reset();
  detector_ = {};
  stragglers_.reset();
  account_.close("straggler", wall_time());
}

void JobMonitor::interrupt(bool discards_work) {
  account_.interrupt(wall_time(), discards_work);
}

void JobMonitor::restart(const std::string& kind, const std::string& cause) {
  account_.restart(wall_time(), kind, cause);
  if (generation_.collector != nullptr) account_.workers_started(wall_time());
  update();
}

void JobMonitor::finish(const std::optional<std::string>& failure) {
  timer_.cancel();
  update();
  account_.finish(wall_time(), failure);
  update();
  if (!series_.intervals().empty()) stage_series();
}

void JobMonitor::note_progress(const pb::Progress& progress) {
  const double now = wall_time();
  if (progress.first_step_age() > 0) account_.stepped(now - progress.first_step_age());
  if (progress.save_age() > 0) account_.saved(now - progress.save_age());
}

void JobMonitor::update() {
  const double now = wall_time();
  if (recorder_.record().state == "waiting") account_.waited_until(now);
  const Goodput goodput = account_.update(now);
  recorder_.set_goodput(goodput, account_.incidents());
}

void JobMonitor::tick() {
  timer_.start(std::chrono::duration<double>(period()), [this] { tick(); });
  update();
  if (generation_.collector == nullptr || std::exchange(is_polling_, true)) return;
  generation_.collector->poll(samples_,
                              while_watching(std::bind_front(&JobMonitor::on_samples, this)));
}

void JobMonitor::on_samples(const Samples& samples) {
  is_polling_ = false;
  const double now = wall_time();
  note_phases(samples);
  measure(samples, now);
  if (!account_.is_interrupted()) {
    look_for_stall(samples, now);
    if (slice_seconds_ > 0) look_for_stragglers(samples, now);
  }
  samples_ = samples;
  polled_at_ = now;
  complete(*latest_);
  update();
  if (now >= next_series_save_ && !series_.intervals().empty()) stage_series();
}

void JobMonitor::note_phases(const Samples& samples) {
  double youngest = std::numeric_limits<double>::infinity();
  bool are_all_through = true;
  for (const RankSamples& rank : samples) {
    const auto phase = rank.latest ? rank.latest->phase() : pb::WorkerSample::BEFORE_INIT;
    are_all_through &= phase == pb::WorkerSample::RUNNING;
    if (phase == pb::WorkerSample::BEFORE_INIT) continue;
    account_.init_began();
    youngest = std::min(youngest, rank.latest->phase_age());
    note_progress(rank.latest->progress());
  }
  if (are_all_through) account_.init_ended(wall_time() - youngest);
}

void JobMonitor::measure(const Samples& samples, double now) {
  LiveView view = generation_.collector->view_of(samples, false);
  view.straggler.reset();  // One poll is too short to name a rank unasked.
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!samples[i].latest || !samples[i].earlier) continue;
    view.ranks[i].step_rate = step_rate(samples[i], latest_->ranks[i].step_rate);
  }
  if (latest_) series_.add(interval_of(view, polled_at_, now));
  if (const double rate = view.ranks[0].step_rate.value_or(0); rate > 0) {
    // The step that has a stall in it must not make the next stall seem usual.
    const double seconds = std::min(1 / rate, 2 * step_seconds_.value_or(1 / rate));
    step_seconds_ = std::lerp(step_seconds_.value_or(seconds), seconds, 0.25);
  }
  latest_ = std::move(view);
}

void JobMonitor::complete(LiveView& view) const {
  if (!latest_ || latest_->ranks.size() != view.ranks.size()) return;
  for (size_t i = 0; i < view.ranks.size(); ++i)
    view.ranks[i].step_rate = latest_->ranks[i].step_rate;
  if (!stragglers_) return;
  view.straggler = stragglers_->slowest;
  for (const int rank : stragglers_->ranks) view.ranks[rank].straggler = true;
}

void JobMonitor::look_for_stall(const Samples& samples, double now) {
  double wait = 0;
  for (const RankSamples& rank : samples) {
    // A wait in init is part of starting, and a rank that takes steps is not held up.
    if (!rank.latest || rank.latest->phase() != pb::WorkerSample::RUNNING) continue;
    const double own = longest_wait({&rank, 1});
    const double since_step = rank.latest->progress().last_step_age();
    wait = std::max(wait, since_step > 0 ? std::min(own, since_step) : own);
  }
  const Incident* stall = account_.find_open("stall");
  if (stall != nullptr && now - wait > polled_at_ - 1 && wait < kMinStallSeconds) {
    account_.close("stall", stall_ended_at_ = (polled_at_ + now) / 2);
    stall = nullptr;
  }
  if (stall == nullptr) {
    if (wait < std::max(kMinStallSeconds, kMinStallSteps * step_seconds_.value_or(0))) return;
    Incident& opened = account_.open("stall", std::max(now - wait, stall_ended_at_));
    opened.cause = "the ranks wait for each other";
    stall = &opened;
    stall_explained_at_ = 0;
  }
  latest_->stall = stall->report;
  if (now - stall->time < 2 * stall_explained_at_) return;
  stall_explained_at_ = now - stall->time;
  explain_stall();
}

void JobMonitor::explain_stall() {
  const auto explain = [this](const Samples& samples) {
    Incident* const stall = account_.find_open("stall");
    if (stall == nullptr || longest_wait(samples) < kMinStallSeconds / 2) return;
    const std::string report = stall_report(samples, generation_.collector->placement());
    stall->cause = cause_of_stall(report, samples);
    stall->report =
        report.size() > kMaxReportBytes
            ? report.substr(0, report.rfind('\n', kMaxReportBytes)).substr(0, kMaxReportBytes)
            : report;
    latest_->stall = stall->report;
    update();
  };
  generation_.collector->poll_stacks({}, while_watching(explain));
}

void JobMonitor::look_for_stragglers(const Samples& samples, double now) {
  // The rank that a stall waits for is not slow, but stuck.
  const bool is_spoilt = slice_.empty() || account_.find_open("stall") != nullptr;
  if (!is_spoilt && now - slice_began_ < slice_seconds_ - period() / 2) return;
  slice_.resize(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    slice_[i].earlier = std::exchange(slice_[i].latest, samples[i].latest);
  }
  const double seconds = now - std::exchange(slice_began_, now);
  if (is_spoilt) return;
  detector_.add_slice(slice_);
  if (detector_.wants_profiles()) generation_.collector->start_profiling();
  stragglers_ = detector_.find(stragglers_.has_value());
  if (!stragglers_) return account_.close("straggler", now);
  Incident* const incident = account_.find_open("straggler");
  if (incident != nullptr && std::ranges::binary_search(named_, stragglers_->slowest)) {
    incident->cost += stragglers_->excess * seconds;
    return;
  }
  // The time before has been counted already if another rank was named then.
  const double span = incident != nullptr ? seconds : seconds * StragglerDetector::kSlices;
  account_.close("straggler", now - span);
  account_.open("straggler", now - span).cost = stragglers_->excess * span;
  name_stragglers(*stragglers_);
}

void JobMonitor::name_stragglers(const Stragglers& found) {
  named_ = found.ranks;
  const std::string text = cat(describe_ranks(found.ranks, generation_.collector->placement()),
                               found.ranks.size() == 1 ? " is " : " are up to ",
                               std::lround(found.slowdown * 100), "% slower than the others");
  account_.find_open("straggler")->cause = text;
  const std::vector<int> workers{generation_.workers[found.slowest],
                                 generation_.workers[found.typical]};
  const auto announce = [this, found, text](const Samples& samples) {
    const std::string line =
        line_of_excess(samples[found.slowest].latest.value_or(pb::WorkerSample()),
                       samples[found.typical].latest.value_or(pb::WorkerSample()));
    const std::string whole = line.empty() ? text : cat(text, "; the extra time goes to ", line);
    if (Incident* const incident = account_.find_open("straggler")) incident->cause = whole;
    update();
    log_warning(whole);
    recorder_.note("straggler", whole);
    generation_.on_stragglers(found);
  };
  generation_.collector->poll_stacks(workers, while_watching(announce));
}

void JobMonitor::stage_series() {
  std::string text = series_.text();
  next_series_save_ =
      wall_time() +
      std::max(kHeartbeatSeconds / 2, static_cast<double>(text.size()) / kSeriesBytesPerSecond);
  recorder_.history().stage_series(std::move(text));
}

}  // namespace hvd
