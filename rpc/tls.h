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

// For TLS 1.3 only, and with no resumption, so that every connection proves itself afresh.
TlsContext make_tls_context();

struct TlsFailure {
  std::string text;
  bool reached = false;  // Whether there was a TCP connection.
  int reason = 0;        // OpenSSL's SSL_R_ code, if TLS itself failed.
  long verification = X509_V_OK;
};

struct TlsConnection {
  Fd socket;  // None if it failed.
  TlsFailure failure;
  std::string address;   // The peer's.
  std::string protocol;  // As agreed by ALPN.
  std::shared_ptr<X509> certificate;
};

using OnTlsConnection = std::function<void(std::shared_ptr<TlsConnection>)>;

class TlsListener {
 public:
  // `on_call` hears how each caller's handshake ended.
  TlsListener(Fd listener, TlsContext context, OnTlsConnection on_call);
  // Stops listening. Calls under way go on.
  ~TlsListener();

  // For later callers.
  void replace_context(TlsContext context);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Tries all the addresses at once. `on_done` gets the first connection, or else the failure that
// says most. A server refuses a certificate only after that, so `on_closed` tells why it ended.
void tls_connect(const std::vector<std::string>& addresses, uint16_t port, TlsContext context,
                 OnTlsConnection on_done, std::function<void(const TlsFailure&)> on_closed = {});

}  // namespace hvd
