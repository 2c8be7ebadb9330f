#include "rpc/tls.h"

#include <array>
#include <cstring>
#include <deque>
#include <tuple>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include "common/address.h"
#include "common/address_race.h"
#include "common/error.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::seconds kHandshakeTimeout{15};
// Unauthenticated clients that stay silent can hold this many descriptors, and no more. It is also
// how many nodes of a Slurm job can be in the middle of connecting back.
constexpr size_t kMaxHandshakes = 1024;

// One thread does all of a process's relaying, for as long as it lives.
asio::io_context& relay_context() {
  static asio::io_context* const io = [] {
    auto* created = new asio::io_context;
    make_thread([created] {
      const auto work_guard = asio::make_work_guard(*created);
      created->run();
    }).detach();
    return created;
  }();
  return *io;
}

asio::ssl::context share_with_asio(const TlsContext& context) {
  SSL_CTX_up_ref(context.get());
  return asio::ssl::context(context.get());
}

class Relay : public std::enable_shared_from_this<Relay> {
 public:
  Relay(TlsContext context, OnTlsConnection done)
      : context_(std::move(context)), done_(std::move(done)) {}

  // Sockets are made here and not by Asio, whose own would stay open across exec.
  void accept(Fd socket, const std::string& address) {
    begin(std::move(socket), address);
    handshake(asio::ssl::stream_base::server);
  }

  void connect(const std::string& address, uint16_t port) {
    error_code invalid;
    const tcp::endpoint endpoint(asio::ip::make_address(address, invalid), port);
    Fd socket(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!invalid && !socket) invalid.assign(errno, boost::system::system_category());
    begin(std::move(socket), address);
    if (invalid) return fail_handshake(invalid);
    tls_.set_verify_mode(asio::ssl::verify_peer);
    tls_.next_layer().async_connect(endpoint, [self = shared_from_this()](error_code error) {
      error ? self->fail_handshake(error) : self->handshake(asio::ssl::stream_base::client);
    });
  }

  [[nodiscard]] bool in_handshake() const { return done_ != nullptr; }

  void close() {
    error_code ignored;
    std::ignore = tls_.next_layer().close(ignored);
    std::ignore = plain_.close(ignored);
  }

  std::function<void(const TlsFailure&)> on_closed;

 private:
  using Buffer = std::array<char, 16 << 10>;

  void begin(Fd socket, const std::string& address) {
    result_->address = address;
    error_code failed;
    std::ignore = tls_.next_layer().assign(tcp::v6(), socket.get(), failed);
    if (!failed) socket.release();
    handshake_timer_.expires_after(kHandshakeTimeout);
    handshake_timer_.async_wait([self = shared_from_this()](error_code cancelled) {
      if (!cancelled && self->in_handshake()) self->close();
    });
  }

  TlsFailure describe(error_code error) {
    TlsFailure failure{error == asio::error::operation_aborted ? "no answer" : error.message(),
                       reached_};
    if (error.category() == asio::error::get_ssl_category()) {
      failure.reason = ERR_GET_REASON(static_cast<unsigned>(error.value()));
      failure.verification = SSL_get_verify_result(tls_.native_handle());
    }
    if (failure.verification != X509_V_OK) {
      failure.text = X509_verify_cert_error_string(failure.verification);
    }
    return failure;
  }

  void fail_handshake(error_code error) {
    result_->failure = describe(error);
    finish();
  }

  void finish() {
    handshake_timer_.cancel();
    std::exchange(done_, nullptr)(std::move(result_));
  }

  void handshake(asio::ssl::stream_base::handshake_type role) {
    reached_ = true;
    error_code ignored;
    std::ignore = tls_.next_layer().set_option(tcp::no_delay(true), ignored);
    std::ignore = tls_.next_layer().set_option(tcp::socket::keep_alive(true), ignored);
    tls_.async_handshake(role, [self = shared_from_this()](error_code error) {
      error ? self->fail_handshake(error) : self->open();
    });
  }

  void open() {
    int ends[2];
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
      return fail_handshake({errno, boost::system::system_category()});
    }
    plain_.assign(asio::local::stream_protocol(), ends[0]);
    result_->socket.reset(ends[1]);
    const unsigned char* protocol = nullptr;
    unsigned size = 0;
    SSL_get0_alpn_selected(tls_.native_handle(), &protocol, &size);
    result_->protocol.assign(protocol, protocol + size);
    result_->certificate.reset(SSL_get_peer_certificate(tls_.native_handle()), X509_free);
    pump(tls_, plain_, inbound_);
    pump(plain_, tls_, outbound_);
    finish();
  }

  template <typename From, typename To>
  void pump(From& from, To& to, Buffer& buffer) {
    const auto self = shared_from_this();
    const auto written = [&, self](error_code error, size_t) {
      error ? self->end(error) : self->pump(from, to, buffer);
    };
    from.async_read_some(asio::buffer(buffer), [&, self, written](error_code error, size_t size) {
      error ? self->end(error) : asio::async_write(to, asio::buffer(buffer, size), written);
    });
  }

  void end(error_code error) {
    if (on_closed) std::exchange(on_closed, nullptr)(describe(error));
    close();
  }

  TlsContext context_;
  asio::ssl::context asio_context_ = share_with_asio(context_);
  asio::ssl::stream<tcp::socket> tls_{relay_context(), asio_context_};
  asio::local::stream_protocol::socket plain_{relay_context()};
  asio::steady_timer handshake_timer_{relay_context()};
  OnTlsConnection done_;
  std::shared_ptr<TlsConnection> result_ = std::make_shared<TlsConnection>();
  bool reached_ = false;
  Buffer inbound_;
  Buffer outbound_;
};

// The attempts of one tls_connect.
struct Race {
  void finished(size_t index, std::shared_ptr<TlsConnection> connection) {
    if (!on_done) return;
    if (!connection->socket) {
      attempts.end(index, connection->failure.text);
      if (!best || !best->failure.reached) best = std::move(connection);
      if (!attempts.all_ended()) return;
      if (!best->failure.reached) best->failure.text = join(attempts.report(addresses));
      return std::exchange(on_done, nullptr)(best);
    }
    relays[index].lock()->on_closed = on_closed;
    for (size_t other = 0; other < relays.size(); ++other) {
      if (const auto loser = relays[other].lock(); loser && other != index) loser->close();
    }
    std::exchange(on_done, nullptr)(std::move(connection));
  }

  OnTlsConnection on_done;
  std::function<void(const TlsFailure&)> on_closed;
  std::vector<std::string> addresses;
  AddressRace attempts{addresses.size()};
  std::vector<std::weak_ptr<Relay>> relays{addresses.size()};
  std::shared_ptr<TlsConnection> best;
};

int secret_slot() {
  static const int index = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return index;
}

unsigned copy_secret(SSL* ssl, unsigned char* out, unsigned capacity) {
  const auto* secret =
      static_cast<std::string*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), secret_slot()));
  return static_cast<unsigned>(secret->copy(reinterpret_cast<char*>(out), capacity));
}

}  // namespace

TlsContext make_tls_context() {
  // The relaying thread may still be at work when the process exits.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  if (context == nullptr) fail(ErrorKind::system, "OpenSSL cannot make a context for TLS");
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  return {context, SSL_CTX_free};
}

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

struct TlsListener::State : std::enable_shared_from_this<State> {
  void accept() {
    if (!acceptor.is_open()) return;
    const auto again = [self = shared_from_this()](error_code) { self->accept(); };
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    auto* generic = reinterpret_cast<sockaddr*>(&peer);
    Fd socket(::accept4(acceptor.native_handle(), generic, &size, SOCK_CLOEXEC));
    if (socket) {
      serve(std::move(socket), IpAddress::from_sockaddr(generic).value_or(IpAddress()).text());
      asio::post(relay_context(), [again] { again({}); });
    } else if (errno == EAGAIN) {
      acceptor.async_wait(tcp::acceptor::wait_read, again);
    } else {  // The error may be transient, such as too many open files.
      pause.expires_after(std::chrono::milliseconds(100));
      pause.async_wait(again);
    }
  }

  void serve(Fd socket, const std::string& address) {
    std::erase_if(handshakes, [](const std::weak_ptr<Relay>& each) {
      return each.expired() || !each.lock()->in_handshake();
    });
    if (handshakes.size() >= kMaxHandshakes) {
      handshakes.front().lock()->close();
      handshakes.pop_front();
    }
    // With make_shared, a weak pointer would keep the buffers allocated.
    const std::shared_ptr<Relay> relay = std::make_unique<Relay>(context, on_accept);
    handshakes.push_back(relay);
    relay->accept(std::move(socket), address);
  }

  TlsContext context;
  OnTlsConnection on_accept;
  tcp::acceptor acceptor{relay_context()};
  asio::steady_timer pause{relay_context()};
  std::deque<std::weak_ptr<Relay>> handshakes;
};

TlsListener::TlsListener(Fd listener, TlsContext context, OnTlsConnection on_accept)
    : state_(std::make_shared<State>()) {
  state_->context = std::move(context);
  state_->on_accept = std::move(on_accept);
  state_->acceptor.assign(tcp::v6(), listener.release());
  asio::post(relay_context(), [state = state_] { state->accept(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only an empty executor throws, and this has one.
TlsListener::~TlsListener() {
  asio::post(state_->acceptor.get_executor(), [state = state_] {
    error_code ignored;
    std::ignore = state->acceptor.close(ignored);
  });
}

void TlsListener::replace_context(TlsContext context) {
  asio::post(relay_context(),
             [state = state_, context = std::move(context)] { state->context = context; });
}

void tls_connect(const std::vector<std::string>& addresses, uint16_t port, TlsContext context,
                 OnTlsConnection on_done, std::function<void(const TlsFailure&)> on_closed) {
  const auto race =
      std::make_shared<Race>(Race{std::move(on_done), std::move(on_closed), addresses});
  asio::post(relay_context(), [=, context = std::move(context)] {
    race->attempts.start_due([&](size_t i) {
      const auto relay = std::make_shared<Relay>(
          context, [race, i](auto connection) { race->finished(i, std::move(connection)); });
      race->relays[i] = relay;
      relay->connect(addresses[i], port);
    });
  });
}

}  // namespace hvd
