#include "runtime/base/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <cstring>
#include <thread>

#include "common/error.h"
#include "common/local_socket.h"
#include "common/tcp.h"

namespace hvd {
namespace {

constexpr int kFlags = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

template <typename Address>
const sockaddr* generic(const Address& address) {
  return reinterpret_cast<const sockaddr*>(&address);
}

IoResult outcome(ssize_t result) {
  if (result >= 0) return {static_cast<size_t>(result), 0};
  return {0, errno == EAGAIN || errno == EINTR ? 0 : errno};
}

msghdr message_of(std::span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

// One byte with room for descriptors beside it.
struct DescriptorMessage {
  explicit DescriptorMessage(size_t count) : control(CMSG_SPACE(count * sizeof(int))) {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  char byte = 0;
  iovec part{&byte, 1};
  std::vector<char> control;
  msghdr header = message_of({&part, 1});
};

}  // namespace

Descriptor listen_unix(const std::string& name) {
  return {listen_locally(name).release(), "listen on a Unix socket"};
}

Descriptor connect_unix(const std::string& name) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (Fd socket = connect_locally(name)) return {socket.release(), "connect"};
    // A full backlog only delays the call.
    if (errno != EAGAIN) fail(ErrorKind::system, errno_text(errno));
  }
}

bool peer_is_same_user(const Descriptor& unix_socket) {
  return peer_user(unix_socket.get()) == ::geteuid();
}

Descriptor listen_tcp(bool loopback_only, int first_port, int last_port) {
  return {open_tcp_listener(loopback_only, first_port, last_port).release(), "listen"};
}

uint16_t local_port(const Descriptor& socket) {
  return bound_port(socket.get());
}

Descriptor start_connecting(const IpAddress& address, uint16_t port) {
  sockaddr_storage target;
  const socklen_t length = address.to_sockaddr(port, target);
  Descriptor socket(::socket(target.ss_family, kFlags, 0), "create a socket");
  if (::connect(socket.get(), generic(target), length) != 0 && errno != EINPROGRESS) {
    fail(ErrorKind::system, errno_text(errno));
  }
  return socket;
}

void tune_tcp(const Descriptor& socket, Duration timeout) {
  constexpr int kProbes = 5;
  const auto interval =
      static_cast<int>(std::clamp(whole_seconds(timeout) / (kProbes + 1), 1L, 32767L));
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

void set_receive_low_water(const Descriptor& socket, size_t bytes) {
  // Older kernels do not grow the buffer to fit the mark, which might then never be reached.
  int buffer = 0;
  socklen_t length = sizeof buffer;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_RCVBUF, &buffer, &length);
  set_option(socket, SOL_SOCKET, SO_RCVLOWAT, std::min(static_cast<int>(bytes), buffer / 4));
}

std::string IoResult::problem() const {
  return error == kClosed ? "the connection was closed" : errno_text(error);
}

IoResult send_some(const Descriptor& socket, std::span<const iovec> parts) {
  const msghdr message = message_of(parts);
  return outcome(::sendmsg(socket.get(), &message, MSG_NOSIGNAL));
}

IoResult send_some(const Descriptor& socket, std::string_view bytes) {
  return outcome(::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

IoResult receive_some(const Descriptor& socket, std::span<const iovec> parts) {
  msghdr message = message_of(parts);
  const ssize_t result = ::recvmsg(socket.get(), &message, 0);
  return result == 0 ? IoResult{0, IoResult::kClosed} : outcome(result);
}

IoResult receive_some(const Descriptor& socket, std::string& inbox, size_t max_bytes) {
  char buffer[16384];
  const iovec part{buffer, std::min(max_bytes, sizeof buffer)};
  const IoResult io = receive_some(socket, {&part, 1});
  inbox.append(buffer, io.bytes);
  return io;
}

void wait_for_socket(const Descriptor& socket, short events, const CancelCheck& check_cancel) {
  pollfd entry{socket.get(), events, 0};
  while (::poll(&entry, 1, kCancelCheckInterval.count()) <= 0) check_cancel();
}

void send_all(const Descriptor& socket, std::string_view bytes, const CancelCheck& check_cancel) {
  while (!bytes.empty()) {
    const IoResult io = send_some(socket, bytes);
    if (io.error != 0) fail(ErrorKind::aborted, io.problem());
    if (io.bytes == 0) wait_for_socket(socket, POLLOUT, check_cancel);
    bytes.remove_prefix(io.bytes);
  }
}

bool send_descriptors(const Descriptor& unix_socket, std::span<const int> descriptors) {
  DescriptorMessage message(descriptors.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
  std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  return ::sendmsg(unix_socket.get(), &message.header, MSG_NOSIGNAL) == 1;
}

std::optional<std::vector<Descriptor>> receive_descriptors(const Descriptor& unix_socket,
                                                           size_t count, int flags) {
  DescriptorMessage message(count);
  if (::recvmsg(unix_socket.get(), &message.header, MSG_CMSG_CLOEXEC | flags) != 1) return {};
  std::vector<Descriptor> received;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  for (size_t i = 0; rights != nullptr && CMSG_LEN((i + 1) * sizeof(int)) <= rights->cmsg_len;
       ++i) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
    received.emplace_back(fd, "receive a descriptor");
  }
  return received;
}

}  // namespace hvd
