#include "runtime/base/socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <thread>

#include "common/error.h"
#include "common/local_socket.h"

namespace hvd {
namespace {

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

}  // namespace

Descriptor connect_unix(const std::string& name) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (Fd socket = connect_locally(name)) return {std::move(socket), "connect"};
    if (errno != EAGAIN) fail(ErrorKind::system, errno_text(errno));
  }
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

}  // namespace hvd
