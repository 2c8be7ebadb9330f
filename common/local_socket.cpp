#include "common/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>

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

}  // namespace hvd
