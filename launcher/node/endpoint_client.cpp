#include "launcher/node/endpoint_client.h"

#include <algorithm>

#include "common/error.h"
#include "common/io.h"
#include "common/resolver.h"
#include "common/strings.h"
#include "config/job/torchrun_values.h"
#include "launcher/hosts/connector.h"
#include "launcher/hosts/waiting.h"
#include "launcher/node/command_filter.h"
#include "proto/greeting.h"

namespace hvd {

void EndpointClient::refresh(std::chrono::duration<double> limit) {
  secret_ = find_node_secret(spec_.torchrun.secret_file);
  bool is_done = false;
  const CallbackScope scope(loop_);
  scope.in_background([name = spec_.nodes.endpoint.host] { return resolve_host(name); },
                      [&](const std::vector<IpAddress>& found) {
                        addresses_ = found;
                        is_done = true;
                      });
  run_at_most(loop_, limit, [&] { return is_done; });
}

bool EndpointClient::is_here() const {
  const std::string& name = spec_.nodes.endpoint.host;
  return name == host_name() || name == "0.0.0.0" ||
         std::ranges::any_of(addresses_, is_own_address);
}

EndpointClient::Connection EndpointClient::connect(const std::string& token,
                                                   std::chrono::duration<double> limit) {
  if (addresses_.empty()) return {.failure = "its name does not resolve"};
  std::vector<std::string> addresses(addresses_.size());
  std::ranges::transform(addresses_, addresses.begin(), &IpAddress::text);
  std::optional<Connection> result;
  std::optional<HostError> mismatch;
  std::optional<GreetingReader> reader;
  const CallbackScope scope(loop_);
  const auto on_connection = [&](const std::shared_ptr<TlsConnection>& connection) {
    const TlsFailure& failure = connection->failure;
    // Only a TLS server answers with an alert.
    if (!connection->socket && failure.reason >= SSL_AD_REASON_OFFSET) {
      result = {.failure = secret_.path.empty() ? "it wants a secret, and this node has none"
                                                : "it does not have the secret in " + secret_.path,
                .secrets_differ = true};
    } else if (!connection->socket) {
      result = {.failure = failure.reached ? "what listens there is not hvdrun" : failure.text};
    } else {
      write_all(connection->socket.get(), greeting_line(token));
      reader.emplace(loop_, std::move(connection->socket), [&](Greeting greeting) {
        mismatch = greeting.mismatch;
        result = {std::move(greeting.socket)};
      });
    }
  };
  tls_connect(addresses, static_cast<uint16_t>(spec_.nodes.endpoint.port), secret_.context,
              scope.from_any_thread(on_connection));
  if (!run_at_most(loop_, limit, [&] { return result.has_value(); }))
    return {.failure = "no hvdrun answers"};
  if (mismatch) {
    fail(ErrorKind::system, "cannot join the job at ", to_text(spec_.nodes.endpoint), ": ",
         printable(mismatch->text), "; install one version on all nodes");
  }
  return std::move(result).value_or(Connection{});
}

}  // namespace hvd
