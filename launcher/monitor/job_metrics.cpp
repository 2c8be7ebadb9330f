#include "launcher/monitor/job_metrics.h"

#include <algorithm>
#include <set>

#include "common/text.h"
#include "http/metrics.h"

namespace hvd {
namespace {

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

}  // namespace

std::string job_metrics(const JobRecord& record, const std::optional<LiveView>&) {
  MetricsText out;
  add_record(out, record);
  return out.text();
}

}  // namespace hvd
