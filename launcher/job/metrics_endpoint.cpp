#include "launcher/job/metrics_endpoint.h"

#include "config/text/values.h"
#include "daemon/host.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kRetryPeriod{1};

}  // namespace

void MetricsEndpoint::open(const std::string& address) {
  const ListenAddress parsed = parse_listen_address(address);
  serve(prefix_errors("--metrics", [&] { return listen_at(parsed); }), parsed);
}

void MetricsEndpoint::open_when_free(const std::string& address) {
  try {
    open(address);
  } catch (const Error& error) {
    log_warning(cat(error.what(), "; the job goes on, and serves its metrics as soon as it can"));
    retry(parse_listen_address(address));
  }
}

void MetricsEndpoint::serve(Fd listener, const ListenAddress& address) {
  const std::string text = "serving metrics at " + address_of(listener);
  server_.emplace(loop_, std::move(listener), collect_);
  address.port == 0 ? log_notice(text) : log_progress(text);
}

// Looking up a name may block, so it is done off the loop.
void MetricsEndpoint::retry(const ListenAddress& address) {
  const auto listen = [address]() -> std::shared_ptr<Fd> {
    try {
      return std::make_shared<Fd>(listen_at(address));
    } catch (const Error&) {
      return nullptr;
    }
  };
  const auto use = [this, address](const std::shared_ptr<Fd>& listener) {
    try {
      if (listener) serve(std::move(*listener), address);
    } catch (const Error& error) {
      log_progress(cat("--metrics: ", error.what()));
    }
    if (!server_) retry(address);
  };
  retry_timer_.start(kRetryPeriod, [this, listen, use] { scope_.in_background(listen, use); });
}

}  // namespace hvd
