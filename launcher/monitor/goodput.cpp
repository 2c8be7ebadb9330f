#include "launcher/monitor/goodput.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace hvd {
namespace {

constexpr size_t kMaxIncidents = 100;
// A program that has called no init by then is taken to have none.
constexpr double kLongestImport = 60;

bool is_reset(const Incident& incident) {
  return incident.kind == "failure" || incident.kind == "resize";
}

double overlap(double from, double to, double begin, double end) {
  return std::max(0.0, std::min(end, to) - std::max(begin, from));
}

}  // namespace

GoodputAccount::GoodputAccount(const JobRecord& record)
    : earlier_(record.goodput.value_or(Goodput())), incidents_(record.incidents) {
  for (Incident& incident : incidents_) incident.ongoing = false;
  run_.begin = record.started + earlier_.waiting + earlier_.total();
  // The workers have gone on without a launcher.
  if (record.epoch <= 1 || earlier_.training <= 0) return;
  run_.first_step = run_.begin;
  const auto reset = std::find_if(incidents_.rbegin(), incidents_.rend(), is_reset);
  run_.inherited_since = reset != incidents_.rend()
                             ? reset->time + reset->duration
                             : record.started + earlier_.waiting + earlier_.starting;
}

void GoodputAccount::waited_until(double time) {
  earlier_.waiting += time - std::exchange(run_.begin, time);
}

void GoodputAccount::workers_started(double time) {
  run_.workers_started = std::min(run_.workers_started, time);
}

void GoodputAccount::init_began() {
  run_.has_init = true;
}

void GoodputAccount::init_ended(double time) {
  run_.init_ended = std::min(run_.init_ended, time);
}

void GoodputAccount::stepped(double time_of_first) {
  has_steps_ = true;
  run_.first_step = std::min(run_.first_step, time_of_first);
}

void GoodputAccount::saved(double time) {
  run_.saved = std::max(run_.saved, time);
}

void GoodputAccount::interrupt(double time, bool discards_work) {
  run_.end = std::min(run_.end, std::max(time, run_.begin));
  run_.discards_work |= discards_work;
  close("stall", run_.end);
  close("straggler", run_.end);
}

void GoodputAccount::restart(double now, const std::string& kind, const std::string& cause) {
  end_run(now, kind, cause);
  run_ = {.begin = run_.end, .is_recovery = true};
}

void GoodputAccount::finish(double now, const std::optional<std::string>& failure) {
  if (failure) {
    end_run(now, "failure", *failure);
    // Nothing has recovered, so the time to stop the other workers is lost too.
    Incident& incident = incidents_.back();
    incident.duration = now - run_.end;
    earlier_.lost += incident.duration;
    incident.cost = incident.lost += incident.duration;
  } else {
    interrupt(now, false);
    run_.end = now;
    run_.discards_work = false;
    earlier_ = with_run(now, true);
  }
  for (Incident& incident : incidents_) incident.ongoing = false;
  run_ = {.begin = now, .end = now};
}

void GoodputAccount::end_run(double now, const std::string& kind, const std::string& cause) {
  interrupt(now, false);
  const double lost_before = earlier_.lost;
  earlier_ = with_run(now, true);
  earlier_.failures += kind == "failure" ? 1 : 0;
  for (Incident& incident : incidents_) incident.ongoing = false;
  Incident& incident = open(kind, run_.end);
  incident.cause = cause;
  incident.cost = incident.lost = earlier_.lost - lost_before;
}

Incident& GoodputAccount::open(const std::string& kind, double since) {
  if (incidents_.size() >= kMaxIncidents) {
    // The newer half stays, so that a job's latest troubles are never missing.
    incidents_.erase(std::ranges::min_element(
        incidents_.begin(), incidents_.begin() + kMaxIncidents / 2, {}, [](const Incident& each) {
          return std::tuple(each.ongoing, each.kind == "failure", each.cost);
        }));
  }
  return incidents_.emplace_back(Incident{.time = since, .kind = kind, .ongoing = true});
}

Incident* GoodputAccount::find_open(std::string_view kind) {
  const auto found = std::ranges::find_if(
      incidents_, [&](const Incident& each) { return each.ongoing && each.kind == kind; });
  return found == incidents_.end() ? nullptr : &*found;
}

void GoodputAccount::close(std::string_view kind, double time) {
  Incident* const incident = find_open(kind);
  if (incident == nullptr) return;
  incident->ongoing = false;
  incident->duration = std::max(0.0, time - incident->time);
  if (kind != "stall") return;
  incident->cost = incident->duration;
  run_.stalls.emplace_back(incident->time, time);
}

Goodput GoodputAccount::update(double now) {
  Goodput goodput = with_run(now, false);
  goodput.recovering += std::max(0.0, now - run_.end);
  for (Incident& incident : incidents_) {
    if (!incident.ongoing || is_reset(incident)) continue;
    incident.duration = now - incident.time;
    if (incident.kind == "stall") incident.cost = incident.duration;
  }
  return goodput;
}

double GoodputAccount::training_begins(double now, bool is_over) const {
  if (has_steps_ || run_.first_step < kNone) return run_.first_step;
  if (run_.has_init) return run_.init_ended;
  return is_over || now > run_.workers_started + kLongestImport ? run_.workers_started : kNone;
}

double GoodputAccount::stalled_between(double from, double to) {
  const Incident* const ongoing = find_open("stall");
  double total = ongoing != nullptr ? overlap(from, to, ongoing->time, to) : 0;
  for (const auto& [begin, end] : run_.stalls) total += overlap(from, to, begin, end);
  return total;
}

// The earlier launcher has counted this as training that was kept.
double GoodputAccount::inherited_loss() const {
  const double from = std::max(run_.inherited_since, run_.saved);
  if (!run_.discards_work || from >= run_.begin) return 0;
  double seconds = run_.begin - from;
  for (const Incident& each : incidents_) {
    if (each.kind == "stall")
      seconds -= overlap(from, run_.begin, each.time, each.time + each.duration);
  }
  return std::clamp(seconds, 0.0, earlier_.training);
}

Goodput GoodputAccount::with_run(double now, bool is_over) {
  const double end = std::max(run_.begin, std::min(now, run_.end));
  const double begins = std::clamp(training_begins(now, is_over), run_.begin, end);
  const double kept_until = run_.discards_work ? std::clamp(run_.saved, begins, end) : end;
  const auto unstalled = [this](double from, double to) {
    return to - from - stalled_between(from, to);
  };
  const double preparing = unstalled(run_.begin, begins);
  Goodput goodput = earlier_;
  (run_.is_recovery ? goodput.recovering : goodput.starting) += preparing;
  const double inherited = inherited_loss();
  goodput.training += unstalled(begins, kept_until) - inherited;
  goodput.lost += unstalled(kept_until, end) + inherited;
  goodput.stalled += stalled_between(run_.begin, end);
  const auto reset = std::find_if(incidents_.rbegin(), incidents_.rend(), is_reset);
  if (run_.is_recovery && reset != incidents_.rend()) {
    reset->duration = begins - run_.begin;
    reset->cost = reset->lost + preparing;
    reset->ongoing = begins == end;
  }
  return goodput;
}

}  // namespace hvd
