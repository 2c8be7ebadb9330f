#include "rpc/reverse_connection.h"

#include <future>
#include <optional>
#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "rpc/tls.h"

namespace hvd {

struct ReverseListener::State {
  State(Fd socket, std::function<void(Fd)> on_accept)
      : port(bound_port(socket.get())),
        listener(std::in_place, std::move(socket), make_psk_context(secret),
                 [on_accept = std::move(on_accept)](const auto& connection) {
                   if (connection->socket) on_accept(std::move(connection->socket));
                 }) {}

  std::string secret = random_hex(32);
  uint16_t port;
  std::optional<TlsListener> listener;
};

ReverseListener::ReverseListener(Fd listener, std::function<void(Fd)> on_accept)
    : state_(std::make_shared<State>(std::move(listener), std::move(on_accept))) {}

void ReverseListener::stop() {
  state_->listener.reset();
}

std::string ReverseListener::ticket(const std::vector<std::string>& addresses) const {
  return cat(state_->secret, ',', state_->port, ',', join(addresses, ","));
}

Ticket Ticket::parse(const std::string& word) {
  const std::vector<std::string> fields = split(word, ',');
  const int64_t port = fields.size() < 3 ? 0 : parse_integer(fields[1]).value_or(0);
  if (port < 1 || port > UINT16_MAX) fail(ErrorKind::system, kTicketVariable, " holds no ticket");
  return {fields[0], static_cast<uint16_t>(port), {fields.begin() + 2, fields.end()}};
}

void connect_back(const std::string& ticket, std::function<void(Fd, std::string failure)> on_done) {
  const auto [secret, port, addresses] = Ticket::parse(ticket);
  tls_connect(addresses, port, make_psk_context(secret),
              [on_done = std::move(on_done), where = cat("port ", port)](const auto& connection) {
                const std::string failure =
                    connection->socket ? "" : cat(where, " (", connection->failure.text, ')');
                on_done(std::move(connection->socket), failure);
              });
}

Fd connect_back(const std::string& ticket) {
  const auto promise = std::make_shared<std::promise<std::pair<Fd, std::string>>>();
  auto future = promise->get_future();
  connect_back(ticket, [promise](Fd socket, std::string failure) {
    promise->set_value({std::move(socket), std::move(failure)});
  });
  auto [socket, failure] = future.get();
  if (!socket) fail(ErrorKind::system, "cannot call the launcher back on ", failure);
  return std::move(socket);
}

}  // namespace hvd
