// Serves a job's --metrics.
#pragma once

#include <optional>
#include <string>

#include "config/agent/agent_file.h"
#include "http/metrics.h"

namespace hvd {

class MetricsEndpoint {
 public:
  MetricsEndpoint(EventLoop& loop, std::function<std::string()> collect)
      : loop_(loop), collect_(std::move(collect)) {}

  // Throws if it cannot listen there.
  void open(const std::string& address);
  // Warns instead and keeps trying, for a port that an earlier job or launcher may still hold.
  void open_when_free(const std::string& address);

 private:
  void serve(Fd listener, const ListenAddress& address);
  void retry(const ListenAddress& address);

  EventLoop& loop_;
  std::function<std::string()> collect_;
  std::optional<MetricsServer> server_;
  Timer retry_timer_{loop_};
  CallbackScope scope_{loop_};
};

}  // namespace hvd
