// TLS connections that look like plain sockets: one thread relays between each and a socket pair,
// so gRPC runs the same as on any other route. Every callback here runs on that thread.
#pragma once

#include <openssl/ssl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/fd.h"

namespace hvd {

using TlsContext = std::shared_ptr<SSL_CTX>;

// The context allows only TLS 1.3 and no resumption, so every connection authenticates afresh.
TlsContext make_tls_context();
// Neither end has a certificate or trusts one, so a handshake succeeds only with the secret.
TlsContext make_psk_context(const std::string& secret);

struct TlsFailure {
  std::string text;
  bool reached = false;  // Whether there was a TCP connection.
  int reason = 0;        // OpenSSL's SSL_R_ code, if TLS itself failed.
  long verification = X509_V_OK;
};

struct TlsConnection {
  Fd socket;  // There is no socket after a failure.
  TlsFailure failure;
  std::string address;   // The peer's IP address.
  std::string protocol;  // The protocol that ALPN agreed on.
  std::shared_ptr<X509> certificate;
};

using OnTlsConnection = std::function<void(std::shared_ptr<TlsConnection>)>;

class TlsListener {
 public:
  // `on_accept` gets the result of each client's handshake.
  TlsListener(Fd listener, TlsContext context, OnTlsConnection on_accept);
  // Stops listening. Open connections go on.
  ~TlsListener();

  // The new context serves later connections.
  void replace_context(TlsContext context);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Tries all the addresses at once. `on_done` gets the first connection, or else the most telling
// failure. A server rejects a certificate only after that, so `on_closed` gets why it ended.
void tls_connect(const std::vector<std::string>& addresses, uint16_t port, TlsContext context,
                 OnTlsConnection on_done, std::function<void(const TlsFailure&)> on_closed = {});

}  // namespace hvd
