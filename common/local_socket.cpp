#include "common/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace hvd {
namespace {

template <typename Attach>
Fd socket_at(const std::string& name, const Attach& attach) {
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (socket && attach(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return socket;
}

std::optional<ucred> peer_of(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

msghdr message_of(iovec& text, std::vector<char>& control) {
  return {.msg_iov = &text,
          .msg_iovlen = 1,
          .msg_control = control.data(),
          .msg_controllen = control.size()};
}

}  // namespace

Fd listen_locally(const std::string& name) {
  Fd socket = socket_at(name, ::bind);
  if (socket && ::listen(socket.get(), SOMAXCONN) != 0) return {};
  return socket;
}

Fd connect_locally(const std::string& name) {
  return socket_at(name, ::connect);
}

std::optional<uid_t> peer_user(int socket) {
  const auto peer = peer_of(socket);
  return peer ? std::optional(peer->uid) : std::nullopt;
}

std::optional<pid_t> peer_process(int socket) {
  const auto peer = peer_of(socket);
  return peer ? std::optional(peer->pid) : std::nullopt;
}

bool send_descriptors(int socket, std::span<const int> descriptors) {
  char byte = 0;
  iovec text{&byte, 1};
  std::vector<char> control(CMSG_SPACE(descriptors.size_bytes()));
  const msghdr message = message_of(text, control);
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
  std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  return ::sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

DescriptorMessage receive_descriptors(int socket, size_t max_count, size_t max_text, int flags) {
  DescriptorMessage received{std::string(max_text, '\0')};
  iovec text{received.text.data(), max_text};
  std::vector<char> control(CMSG_SPACE(max_count * sizeof(int)));
  msghdr message = message_of(text, control);
  received.text.resize(std::max<ssize_t>(::recvmsg(socket, &message, MSG_CMSG_CLOEXEC | flags), 0));
  const cmsghdr* rights = received.text.empty() ? nullptr : CMSG_FIRSTHDR(&message);
  for (size_t at = 0; rights != nullptr && CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
    received.descriptors.emplace_back(fd);
  }
  return received;
}

}  // namespace hvd
