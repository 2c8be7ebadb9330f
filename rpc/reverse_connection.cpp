#include "rpc/reverse_connection.h"

#include <cstring>
#include <future>
#include <optional>
#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "rpc/tls.h"

namespace hvd {
namespace {

int secret_slot() {
  static const int index = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return index;
}

unsigned copy_secret(SSL* ssl, unsigned char* out, unsigned capacity) {
  const auto* secret =
      static_cast<std::string*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), secret_slot()));
  return static_cast<unsigned>(secret->copy(reinterpret_cast<char*>(out), capacity));
}

// Neither end has a certificate or trusts one, so a handshake succeeds only with the secret.
TlsContext make_psk_context(const std::string& secret) {
  const auto owner =
      std::make_shared<std::pair<std::string, TlsContext>>(secret, make_tls_context());
  SSL_CTX* context = owner->second.get();
  SSL_CTX_set_ex_data(context, secret_slot(), &owner->first);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_server_callback(context,
                                  [](SSL* ssl, const char*, unsigned char* out, unsigned capacity) {
                                    return copy_secret(ssl, out, capacity);
                                  });
  SSL_CTX_set_psk_client_callback(context, [](SSL* ssl, const char*, char* identity, unsigned,
                                              unsigned char* out, unsigned capacity) {
    std::memcpy(identity, "job", sizeof "job");
    return copy_secret(ssl, out, capacity);
  });
  return {owner, context};
}

}  // namespace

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
