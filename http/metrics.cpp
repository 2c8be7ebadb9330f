#include "http/metrics.h"

#include <unicode/utf8.h>

#include "common/text.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kRefreshPeriod{1};
// Prometheus's default timeout is 10 s.
constexpr std::chrono::seconds kRefreshTimeout{5};

// Prometheus refuses a whole scrape for one value that is not UTF-8.
std::string escaped(std::string_view value) {
  std::string text;
  for (size_t next = 0; next < value.size();) {
    const size_t start = next;
    UChar32 c = 0;
    U8_NEXT(value, next, value.size(), c);  // NOLINT(bugprone-inc-dec-in-conditions)
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c < 0 ? "\uFFFD" : c == '\n' ? "n" : value.substr(start, next - start);
  }
  return text;
}

}  // namespace

MetricsText& MetricsText::metric(const std::string& name, const std::string& help) {
  name_ = name;
  heading_ = cat("# HELP ", name, ' ', help, "\n# TYPE ", name,
                 name.ends_with("_total") ? " counter\n" : " gauge\n");
  return *this;
}

void MetricsText::add(double value, const Labels& labels) {
  text_ += cat(std::exchange(heading_, ""), name_);
  char separator = '{';
  for (const auto& [name, text] : labels) {
    text_ += cat(std::exchange(separator, ','), name, "=\"", escaped(text), '"');
  }
  text_ += cat(labels.empty() ? " " : "} ", value, '\n');
}

MetricsServer::MetricsServer(EventLoop& loop, Fd listener, std::function<std::string()> collect)
    : collect_(std::move(collect)),
      scope_(loop),
      ask_to_refresh_(scope_.from_any_thread([this] { refresh(); })),
      server_(std::move(listener), {}, std::bind_front(&MetricsServer::answer, this)) {}

MetricsServer::~MetricsServer() {
  const std::lock_guard lock(mutex_);
  is_closing_ = true;
  refreshed_.notify_all();
}

void MetricsServer::refresh() {
  std::string text = collect_();
  const std::lock_guard lock(mutex_);
  text_.swap(text);
  is_refreshing_ = false;
  refreshed_.notify_all();
}

HttpResponse MetricsServer::answer(const HttpRequest& request) {
  if (request.path != "/metrics") return {404, "the metrics are at /metrics\n"};
  std::unique_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (!is_refreshing_ && (text_.empty() || now >= asked_ + kRefreshPeriod)) {
    is_refreshing_ = true;
    asked_ = now;
    ask_to_refresh_();
  }
  refreshed_.wait_until(lock, asked_ + kRefreshTimeout,
                        [this] { return !is_refreshing_ || is_closing_; });
  if (is_refreshing_) return {503, "hvdrun's event loop does not answer\n"};
  return {200, text_, "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace hvd
