#include "launcher/monitor/job_metrics.h"

#include <algorithm>
#include <set>
#include <span>

#include "common/text.h"
#include "http/metrics.h"

namespace hvd {
namespace {

// These two bound the number of series, whatever the job's size.
constexpr size_t kMaxRanksWithSeries = 256;
constexpr int kMaxNamedStragglers = 16;

struct Measure {
  const char* name;
  const char* help;
};
// In the order of LiveView::Rank::measures().
constexpr std::array<Measure, 6> kMeasures{{
    {"steps_per_second", "Training steps in each second"},
    {"waiting_ratio", "The share of the time with a collective in flight"},
    {"cpu_cores", "Busy cores"},
    {"resident_memory_bytes", "Resident memory"},
    {"gpu_utilization_ratio", "How busy the GPU is"},
    {"gpu_memory_bytes", "GPU memory"},
}};

MetricsText::Labels labels_of(const JobRecord::Rank& rank) {
  return {{"rank", cat(rank.rank)}, {"host", rank.host}};
}

void add_record(MetricsText& out, const JobRecord& record) {
  out.metric("hvdrun_job_info", "The job's id and name, and the version of hvdrun.")
      .add(1, {{"id", record.id}, {"name", record.name}, {"version", HVDRUN_VERSION}});
  out.metric("hvdrun_job_start_time_seconds", "When the job was launched, since 1970.")
      .add(record.started);
  out.metric("hvdrun_job_state", "1 for the job's state, and 0 for the others.");
  for (const char* state :
       {"waiting", "starting", "running", "stopping", "succeeded", "failed", "stopped"}) {
    out.add(record.state == state ? 1 : 0, {{"state", state}});
  }
  out.metric("hvdrun_job_ranks", "Ranks of the latest attempt, by state.");
  for (const char* state : {"running", "exited", "lost"}) {
    out.add(std::ranges::count(record.ranks, state, &JobRecord::Rank::state), {{"state", state}});
  }
  std::set<std::string_view> hosts;
  for (const JobRecord::Rank& rank : record.ranks) hosts.insert(rank.host);
  out.metric("hvdrun_job_hosts", "Hosts of the latest attempt.").add(hosts.size());
  out.metric("hvdrun_job_restarts_total", "Attempts after the first.").add(record.attempt - 1);
}

void add_goodput(MetricsText& out, const JobRecord& record) {
  const Goodput goodput = record.goodput.value_or(Goodput());
  out.metric("hvdrun_job_failures_total", "Failures, whether a restart or a reset has followed.")
      .add(goodput.failures);
  // These are no counters, because a failure moves time from training to lost.
  out.metric("hvdrun_job_time_seconds", "How the job's time divides, as estimated.");
  for (const auto& [part, seconds] : {std::pair{"waiting", goodput.waiting},
                                      {"starting", goodput.starting},
                                      {"training", goodput.training},
                                      {"lost", goodput.lost},
                                      {"recovering", goodput.recovering},
                                      {"stalled", goodput.stalled}}) {
    out.add(seconds, {{"part", part}});
  }
  out.metric("hvdrun_job_goodput_ratio", "The share of its time that is kept training.");
  if (goodput.total() > 0) out.add(goodput.training / goodput.total());
  const bool is_stalled = std::ranges::any_of(
      record.incidents, [](const Incident& each) { return each.ongoing && each.kind == "stall"; });
  out.metric("hvdrun_job_stalled", "1 while the job is stalled.").add(is_stalled ? 1 : 0);
}

void add_progress(MetricsText& out, const JobRecord& record, std::span<const LiveView::Rank> live) {
  std::optional<uint64_t> steps;
  int stragglers = 0;
  out.metric("hvdrun_rank_straggler", "1 for a rank that slows the job down.");
  for (size_t i = 0; i < live.size(); ++i) {
    steps = std::max(steps, live[i].steps);
    if (live[i].straggler && ++stragglers <= kMaxNamedStragglers) {
      out.add(1, labels_of(record.ranks[i]));
    }
  }
  out.metric("hvdrun_job_stragglers", "Ranks that slow the job down.").add(stragglers);
  out.metric("hvdrun_job_steps_total", "The most steps that a running worker has taken.");
  if (steps) out.add(static_cast<double>(*steps));
}

void add_measure(MetricsText& out, const JobRecord& record, std::span<const LiveView::Rank> live,
                 size_t measure) {
  const auto& [name, help] = kMeasures[measure];
  std::vector<double> known;
  out.metric(cat("hvdrun_rank_", name), cat(help, ", by rank."));
  for (size_t i = 0; i < live.size(); ++i) {
    const std::optional<double> value = live[i].measures()[measure];
    if (!value) continue;
    known.push_back(*value);
    if (live.size() <= kMaxRanksWithSeries) out.add(*value, labels_of(record.ranks[i]));
  }
  if (known.empty()) return;
  std::ranges::sort(known);
  out.metric(cat("hvdrun_job_rank_", name), cat(help, ", over all ranks."));
  out.add(known.front(), {{"statistic", "min"}});
  out.add((known[(known.size() - 1) / 2] + known[known.size() / 2]) / 2, {{"statistic", "median"}});
  out.add(known.back(), {{"statistic", "max"}});
}

}  // namespace

std::string job_metrics(const JobRecord& record, const std::optional<LiveView>& live) {
  std::span<const LiveView::Rank> ranks;
  if (live && live->ranks.size() == record.ranks.size()) ranks = live->ranks;
  MetricsText out;
  add_record(out, record);
  add_goodput(out, record);
  add_progress(out, record, ranks);
  for (size_t measure = 0; measure < kMeasures.size(); ++measure) {
    add_measure(out, record, ranks, measure);
  }
  return out.text();
}

}  // namespace hvd
