#include "daemon/agent_metrics.h"

#include "http/metrics.h"

namespace hvd {

std::string AgentMetrics::text(const ResourcePool& pool, size_t queued, bool is_draining) const {
  MetricsText out;
  const auto add = [&out](const std::string& name, auto value, const char* help) {
    out.metric("hvdrun_agent_" + name, help).add(static_cast<double>(value));
  };
  out.metric("hvdrun_agent_info", "The version of hvdrun.").add(1, {{"version", HVDRUN_VERSION}});
  add("start_time_seconds", started, "When the agent started, since 1970.");
  add("certificate_expiry_time_seconds", certificate_expiry,
      "When its certificate expires, since 1970.");
  add("draining", is_draining, "1 if it takes no new job.");
  add("slots", pool.slots(), "Slots that it gives out.");
  add("free_slots", pool.free_slots(), "Slots that no job holds.");
  add("gpus", pool.gpus().size(), "GPUs that it gives out.");
  add("free_gpus", pool.free_gpus().size(), "GPUs that no job holds.");
  add("jobs", pool.jobs(), "Jobs that hold slots.");
  add("queued_jobs", queued, "Jobs that wait for slots.");
  add("jobs_started_total", jobs_started, "Jobs that it has given slots.");
  add("jobs_refused_total", jobs_refused, "Requests that it has refused.");
  add("tls_failures_total", tls_failures, "Connections whose TLS handshake has failed.");
  return out.text();
}

}  // namespace hvd
