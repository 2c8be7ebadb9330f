#include "runtime/transport/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "runtime/transport/tcp/dialer.h"

namespace hvd {
namespace {

void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

// A sleeper is woken for this much, not for each packet, where it shares a core with computation.
constexpr size_t kLowWaterBytes = 128 << 10;

class TcpLink final : public Link {
 public:
  explicit TcpLink(Descriptor socket) : socket_(std::move(socket)) {}

  IoResult send(std::span<const iovec> parts) override { return send_some(socket_, parts); }
  IoResult receive(std::span<const iovec> parts) override { return receive_some(socket_, parts); }
  pollfd writable() override { return {socket_.get(), POLLOUT, 0}; }
  pollfd readable(size_t wanted) override {
    const int bytes = static_cast<int>(std::min(wanted, kLowWaterBytes));
    if (bytes != low_water_) {
      // Older kernels do not grow the buffer to fit the mark, which might then never be reached.
      int buffer = 0;
      socklen_t length = sizeof buffer;
      ::getsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUF, &buffer, &length);
      low_water_ = std::min(bytes, buffer / 4);
      set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, low_water_);
    }
    return {socket_.get(), POLLIN, 0};
  }

 private:
  Descriptor socket_;
  int low_water_ = 1;
};

}  // namespace

void tune_tcp(const Descriptor& socket, LinkPurpose purpose, Duration timeout) {
  constexpr int kProbes = 5;
  const auto interval =
      static_cast<int>(std::clamp(whole_seconds(timeout) / (kProbes + 1), 1L, 32767L));
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  // Probes stop while data is unacknowledged. Data links cannot have this limit, because it also
  // ends a connection whose reader is merely slow.
  if (purpose == LinkPurpose::notices) {
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, poll_timeout(Clock::now() + timeout));
  }
}

LinkPtr make_tcp_link(Descriptor socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

}  // namespace hvd
