#include "http/server.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <charconv>
#include <deque>
#include <thread>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "common/resource_limits.h"
#include "common/strings.h"

namespace hvd {
namespace asio = boost::asio;
namespace http = boost::beast::http;
namespace {

using ErrorCode = boost::system::error_code;
using Stream = asio::posix::stream_descriptor;

// A browser sends the cookies of every other program on localhost too.
constexpr uint32_t kMaxRequestBytes = 32 << 10;
constexpr std::chrono::seconds kReadTimeout{5};
constexpr std::chrono::seconds kWriteTimeout{30};
// These two limits are for each thread.
constexpr size_t kMaxConnections = 64;
constexpr std::chrono::milliseconds kAcceptPeriod{2};

// A percent sign without two hexadecimal digits stands for itself, as it does in browsers.
std::string decode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const char* digits = &text[i] + 1;
    unsigned char byte = 0;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i] == '+' ? ' ' : text[i];
    }
  }
  return decoded;
}

HttpRequest request_from(const http::request<http::empty_body>& message) {
  const std::string target(message.target());
  const size_t mark = target.find('?');
  HttpRequest request{.path = target.substr(0, mark),
                      .host = std::string(message[http::field::host]),
                      .authorization = std::string(message[http::field::authorization])};
  if (mark == std::string::npos) return request;
  for (const std::string& pair : split(target.substr(mark + 1), '&')) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) continue;
    request.query[decode(pair.substr(0, equals))] = decode(pair.substr(equals + 1));
  }
  return request;
}

// A connection carries one request.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& io, Fd socket, const HttpServer::Options& options,
             const HttpServer::Handler& handler)
      : stream_(io, socket.get()), deadline_(io), options_(options), handler_(handler) {
    socket.release();
    parser_.header_limit(kMaxRequestBytes);
  }

  void start() {
    close_after(kReadTimeout);
    http::async_read(stream_, buffer_, parser_,
                     [self = shared_from_this()](ErrorCode error, size_t) { self->answer(error); });
  }

  void close() {
    ErrorCode ignored;
    stream_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

 private:
  void close_after(std::chrono::seconds timeout) {
    deadline_.expires_after(timeout);
    deadline_.async_wait([weak = weak_from_this()](ErrorCode error) {
      if (const auto self = weak.lock(); self && !error) self->close();
    });
  }

  HttpResponse handle() {
    const http::verb method = parser_.get().method();
    if (method != http::verb::get && method != http::verb::head) {
      response_.set(http::field::allow, "GET, HEAD");
      return {405, "only GET and HEAD are served\n"};
    }
    try {
      return handler_(request_from(parser_.get()));
    } catch (const Error& error) {
      return {error.kind() == ErrorKind::invalid_argument ? 400 : 500, cat(error.what(), '\n')};
    } catch (const std::exception& error) {
      return {500, cat(error.what(), '\n')};
    }
  }

  void answer(ErrorCode error) {
    if (!stream_.is_open() || error == http::error::end_of_stream) return;
    HttpResponse answer = error ? HttpResponse{400, error.message() + '\n'} : handle();
    response_.result(answer.status);
    response_.keep_alive(false);
    response_.set(http::field::content_type, answer.type);
    for (const auto& [name, value] : options_.headers) response_.set(name, value);
    response_.content_length(answer.body.size());
    if (parser_.get().method() != http::verb::head) response_.body() = std::move(answer.body);
    close_after(kWriteTimeout);
    http::async_write(stream_, response_, [self = shared_from_this()](ErrorCode, size_t) {});
  }

  Stream stream_;
  asio::steady_timer deadline_;
  const HttpServer::Options& options_;
  const HttpServer::Handler& handler_;
  boost::beast::flat_buffer buffer_{kMaxRequestBytes};
  http::request_parser<http::empty_body> parser_;
  http::response<http::string_body> response_;
};

}  // namespace

// The threads share only the listening socket, from which an idle one takes the next connection.
class HttpServer::Thread {
 public:
  Thread(int listener, Options options, Handler handler)
      : options_(std::move(options)),
        handler_(std::move(handler)),
        listener_(io_, ::fcntl(listener, F_DUPFD_CLOEXEC, 0)) {
    accept();
    thread_ = make_thread([this] { run(); });
  }

  ~Thread() {
    io_.stop();
    thread_.join();
  }

 private:
  void run() {
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // A lack of memory ends the connection that met it, and must not end the process.
      }
    }
  }

  // Asio's own accept would leave the socket open in the processes that another thread starts.
  void accept() {
    Fd socket(::accept4(listener_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && errno == EAGAIN) {
      return listener_.async_wait(Stream::wait_read, [this](ErrorCode) { accept(); });
    }
    pause_.expires_after(kAcceptPeriod);
    pause_.async_wait([this](ErrorCode) { accept(); });
    if (!socket) return;
    std::erase_if(connections_, [](const auto& connection) { return connection.expired(); });
    if (connections_.size() == kMaxConnections) {
      connections_.front().lock()->close();
      connections_.pop_front();
    }
    const auto connection =
        std::make_shared<Connection>(io_, std::move(socket), options_, handler_);
    connections_.push_back(connection);
    connection->start();
  }

  Options options_;
  Handler handler_;
  asio::io_context io_{1};
  Stream listener_;
  asio::steady_timer pause_{io_};
  std::deque<std::weak_ptr<Connection>> connections_;  // The oldest is first.
  std::thread thread_;
};

HttpServer::HttpServer(Fd listener, const Options& options, const Handler& handler)
    : listener_(std::move(listener)) {
  for (int i = 0; i < options.threads; ++i) {
    threads_.push_back(std::make_unique<Thread>(listener_.get(), options, handler));
  }
}

HttpServer::~HttpServer() = default;

}  // namespace hvd
