// A job's Prometheus metrics. docs/guides/metrics.md lists them.
#pragma once

#include "launcher/monitor/status_view.h"

namespace hvd {

std::string job_metrics(const JobRecord& record, const std::optional<LiveView>& live);

}  // namespace hvd
