// Serves /metrics in Prometheus's text format.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <vector>

#include "common/callback_scope.h"
#include "http/server.h"

namespace hvd {

class MetricsText {
 public:
  using Labels = std::vector<std::pair<std::string, std::string>>;

  // Begins the metric that add() then gives samples. It is a counter if its name ends in _total.
  MetricsText& metric(const std::string& name, const std::string& help);
  void add(double value, const Labels& labels = {});
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string name_;
  std::string heading_;  // It is written before the first sample, if there is one.
  std::string text_;
};

// However many clients ask, `collect` runs on the loop at most once a second, and the loop never
// waits for one.
class MetricsServer {
 public:
  MetricsServer(EventLoop& loop, Fd listener, std::function<std::string()> collect);
  ~MetricsServer();

 private:
  void refresh();
  HttpResponse answer(const HttpRequest& request);

  std::function<std::string()> collect_;
  CallbackScope scope_;
  Callback ask_to_refresh_;
  std::mutex mutex_;
  std::condition_variable refreshed_;
  std::string text_;
  std::chrono::steady_clock::time_point asked_;
  bool is_refreshing_ = false;
  bool is_closing_ = false;
  HttpServer server_;  // Its thread uses the other members, so it comes last.
};

}  // namespace hvd
