#include "proto/call_back.h"

#include <array>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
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

#include "common/error.h"

#include "common/random.h"
#include "common/strings.h"
#include "common/tcp.h"

namespace hvd {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::seconds kTimeToShakeHands{15};

// One thread does all of a process's relaying, for as long as it lives.
asio::io_context& relay_context() {
  static asio::io_context* const io = [] {
    auto* created = new asio::io_context;
    std::thread([created] {
      const auto busy = asio::make_work_guard(*created);
      created->run();
    }).detach();
    return created;
  }();
  return *io;
}

// Neither end has a certificate or trusts one, so a handshake succeeds only with the secret.
class Key {
 public:
  explicit Key(std::string text) : secret(std::move(text)) {
    SSL_CTX* native = context.native_handle();
    SSL_CTX_set_ex_data(native, slot(), this);
    SSL_CTX_set_num_tickets(native, 0);
    SSL_CTX_set_ciphersuites(native, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_psk_server_callback(native, [](SSL* ssl, const char*, unsigned char* out,
                                               unsigned room) { return copy(ssl, out, room); });
    SSL_CTX_set_psk_client_callback(native, [](SSL* ssl, const char*, char* identity, unsigned,
                                               unsigned char* out, unsigned room) {
      std::memcpy(identity, "job", sizeof "job");
      return copy(ssl, out, room);
    });
  }
  Key(const Key&) = delete;

  const std::string secret;
  asio::ssl::context context{asio::ssl::context::tlsv13};

 private:
  static int slot() {
    static const int index = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
    return index;
  }
  static unsigned copy(SSL* ssl, unsigned char* out, unsigned room) {
    const auto* key = static_cast<Key*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), slot()));
    return static_cast<unsigned>(key->secret.copy(reinterpret_cast<char*>(out), room));
  }
};

class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // Gets the other end of the socket pair, or nothing and the reason.
  using Done = std::function<void(Fd, const std::string& error)>;

  Relay(tcp::socket socket, std::shared_ptr<Key> key, Done done)
      : key_(std::move(key)), tls_(std::move(socket), key_->context), done_(std::move(done)) {}

  void accept() {
    start_clock();
    shake_hands(asio::ssl::stream_base::server);
  }

  void connect(const tcp::endpoint& endpoint) {
    tls_.set_verify_mode(asio::ssl::verify_peer);
    start_clock();
    tls_.next_layer().async_connect(endpoint, [self = shared_from_this()](error_code error) {
      error ? self->give_up(error) : self->shake_hands(asio::ssl::stream_base::client);
    });
  }

 private:
  using Buffer = std::array<char, 16 << 10>;

  void start_clock() {
    clock_.expires_after(kTimeToShakeHands);
    clock_.async_wait([self = shared_from_this()](error_code cancelled) {
      if (!cancelled) self->close();
    });
  }

  void give_up(error_code error) {
    clock_.cancel();
    done_(Fd(), error == asio::error::operation_aborted ? "no answer" : error.message());
  }

  void shake_hands(asio::ssl::stream_base::handshake_type role) {
    error_code ignored;
    std::ignore = tls_.next_layer().set_option(tcp::no_delay(true), ignored);
    ::fcntl(tls_.next_layer().native_handle(), F_SETFD, FD_CLOEXEC);
    tls_.async_handshake(role, [this, self = shared_from_this()](error_code error) {
      int ends[2];
      if (!error && ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        error.assign(errno, boost::system::system_category());
      }
      if (error) return give_up(error);
      clock_.cancel();
      plain_.assign(asio::local::stream_protocol(), ends[0]);
      pump(tls_, plain_, inbound_);
      pump(plain_, tls_, outbound_);
      done_(Fd(ends[1]), "");
    });
  }

  template <typename From, typename To>
  void pump(From& from, To& to, Buffer& buffer) {
    const auto self = shared_from_this();
    const auto written = [&, self](error_code error, size_t) {
      error ? self->close() : self->pump(from, to, buffer);
    };
    from.async_read_some(asio::buffer(buffer), [&, self, written](error_code error, size_t size) {
      error ? self->close() : asio::async_write(to, asio::buffer(buffer, size), written);
    });
  }

  void close() {
    error_code ignored;
    std::ignore = tls_.next_layer().close(ignored);
    std::ignore = plain_.close(ignored);
  }

  std::shared_ptr<Key> key_;
  asio::ssl::stream<tcp::socket> tls_;
  asio::local::stream_protocol::socket plain_{relay_context()};
  asio::steady_timer clock_{relay_context()};
  Done done_;
  Buffer inbound_;
  Buffer outbound_;
};

}  // namespace

struct CallBackListener::State : std::enable_shared_from_this<State> {
  void accept() {
    acceptor.async_accept([this, self = shared_from_this()](error_code error, tcp::socket socket) {
      if (error) {  // Such as too many open files, which may pass.
        pause.expires_after(std::chrono::milliseconds(100));
        if (acceptor.is_open()) pause.async_wait([self](error_code) { self->accept(); });
        return;
      }
      const auto done = [self](Fd call, const std::string&) {
        if (call) self->on_call(std::move(call));
      };
      std::make_shared<Relay>(std::move(socket), key, done)->accept();
      accept();
    });
  }

  std::shared_ptr<Key> key = std::make_shared<Key>(random_hex(32));
  tcp::acceptor acceptor{relay_context()};
  asio::steady_timer pause{relay_context()};
  std::function<void(Fd)> on_call;
  uint16_t port = 0;
};

CallBackListener::CallBackListener(Fd listener, std::function<void(Fd)> on_call)
    : state_(std::make_shared<State>()) {
  state_->on_call = std::move(on_call);
  state_->port = bound_port(listener.get());
  state_->acceptor.assign(tcp::v6(), listener.release());
  asio::post(relay_context(), [state = state_] { state->accept(); });
}

void CallBackListener::stop() {
  asio::post(relay_context(), [state = state_] { state->acceptor.close(); });
}

std::string CallBackListener::ticket(const std::vector<std::string>& addresses) const {
  return cat(state_->key->secret, ',', state_->port, ',', join(addresses, ","));
}

Fd call_back(const std::string& ticket) {
  const std::vector<std::string> fields = split(ticket, ',');
  if (fields.size() < 3) fail(ErrorKind::system, kCallBackVariable, " holds no ticket");
  struct Race {
    std::mutex mutex;
    std::condition_variable changed;
    Fd winner;
    bool won = false;
    std::vector<std::string> errors;
  };
  const auto race = std::make_shared<Race>();
  const auto key = std::make_shared<Key>(fields[0]);
  const auto port = static_cast<uint16_t>(parse_integer(fields[1]).value_or(0));
  for (size_t i = 2; i < fields.size(); ++i) {
    const auto done = [race, address = fields[i]](Fd call, const std::string& error) {
      const std::lock_guard lock(race->mutex);
      if (!call) {
        race->errors.push_back(cat(address, ": ", error));
      } else if (!std::exchange(race->won, true)) {
        race->winner = std::move(call);
      }
      race->changed.notify_all();
    };
    const tcp::endpoint endpoint(asio::ip::make_address(fields[i]), port);
    asio::post(relay_context(), [=] {
      std::make_shared<Relay>(tcp::socket(relay_context()), key, done)->connect(endpoint);
    });
  }
  std::unique_lock lock(race->mutex);
  race->changed.wait(lock,
                     [&] { return race->winner || race->errors.size() == fields.size() - 2; });
  if (race->winner) return std::move(race->winner);
  fail(ErrorKind::system, "cannot call the launcher back on port ", port, " (", join(race->errors),
       ')');
}

}  // namespace hvd
