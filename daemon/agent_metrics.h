// A standing agent's Prometheus metrics. docs/guides/metrics.md lists them.
#pragma once

#include <ctime>
#include <string>

#include "daemon/resource_pool.h"

namespace hvd {

struct AgentMetrics {
  std::time_t started = std::time(nullptr);
  std::time_t certificate_expiry = 0;
  uint64_t jobs_started = 0;
  uint64_t jobs_refused = 0;
  uint64_t tls_failures = 0;

  [[nodiscard]] std::string text(const ResourcePool& pool, size_t queued, bool is_draining) const;
};

}  // namespace hvd
