#include "proto/call_back.h"

#include <cstring>
#include <future>
#include <optional>
#include <utility>

#include "common/error.h"
#include "common/random.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "proto/tls.h"

namespace hvd {
namespace {

int secret_slot() {
  static const int index = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return index;
}

unsigned copy_secret(SSL* ssl, unsigned char* out, unsigned room) {
  const auto* secret =
      static_cast<std::string*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), secret_slot()));
  return static_cast<unsigned>(secret->copy(reinterpret_cast<char*>(out), room));
}

// Neither end has a certificate or trusts one, so a handshake succeeds only with the secret.
TlsContext keyed_by(const std::string& secret) {
  const auto owner =
      std::make_shared<std::pair<std::string, TlsContext>>(secret, make_tls_context());
  SSL_CTX* context = owner->second.get();
  SSL_CTX_set_ex_data(context, secret_slot(), &owner->first);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_server_callback(context,
                                  [](SSL* ssl, const char*, unsigned char* out, unsigned room) {
                                    return copy_secret(ssl, out, room);
                                  });
  SSL_CTX_set_psk_client_callback(context, [](SSL* ssl, const char*, char* identity, unsigned,
                                              unsigned char* out, unsigned room) {
    std::memcpy(identity, "job", sizeof "job");
    return copy_secret(ssl, out, room);
  });
  return {owner, context};
}

}  // namespace

struct CallBackListener::State {
  State(Fd socket, std::function<void(Fd)> on_call)
      : port(bound_port(socket.get())),
        listener(std::in_place, std::move(socket), keyed_by(secret),
                 [on_call = std::move(on_call)](const auto& call) {
                   if (call->socket) on_call(std::move(call->socket));
                 }) {}

  std::string secret = random_hex(32);
  uint16_t port;
  std::optional<TlsListener> listener;
};

CallBackListener::CallBackListener(Fd listener, std::function<void(Fd)> on_call)
    : state_(std::make_shared<State>(std::move(listener), std::move(on_call))) {}

void CallBackListener::stop() {
  state_->listener.reset();
}

std::string CallBackListener::ticket(const std::vector<std::string>& addresses) const {
  return cat(state_->secret, ',', state_->port, ',', join(addresses, ","));
}

Fd call_back(const std::string& ticket) {
  const std::vector<std::string> fields = split(ticket, ',');
  if (fields.size() < 3) fail(ErrorKind::system, kCallBackVariable, " holds no ticket");
  const auto port = static_cast<uint16_t>(parse_integer(fields[1]).value_or(0));
  const auto promise = std::make_shared<std::promise<std::shared_ptr<TlsConnection>>>();
  auto future = promise->get_future();
  tls_connect({fields.begin() + 2, fields.end()}, port, keyed_by(fields[0]),
              [promise](auto call) { promise->set_value(std::move(call)); });
  const auto call = future.get();
  if (call->socket) return std::move(call->socket);
  fail(ErrorKind::system, "cannot call the launcher back on port ", port, " (", call->failure.text,
       ')');
}

}  // namespace hvd
