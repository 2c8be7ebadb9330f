#include "common/tcp.h"

#include <netinet/in.h>

#include <algorithm>
#include <charconv>

#include "common/error.h"

namespace hvd {

bool is_allowed(const std::vector<std::string>& patterns, const InterfaceAddress& own) {
  return patterns.empty() || std::ranges::any_of(patterns, [&](const std::string& pattern) {
           const size_t slash = pattern.find('/');
           const auto network = IpAddress::parse(pattern.substr(0, slash));
           if (!network) return pattern == own.interface;
           int prefix = 128;
           if (slash != std::string::npos) {
             std::from_chars(pattern.data() + slash + 1, pattern.data() + pattern.size(), prefix);
           }
           return own.address.in_subnet(*network, prefix);
         });
}

Fd try_to_listen(const IpAddress& address, int port) {
  constexpr int kOn = 1;
  constexpr int kOff = 0;
  sockaddr_storage storage;
  const socklen_t length = address.to_sockaddr(static_cast<uint16_t>(port), storage);
  Fd socket(::socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) return socket;
  if (!address.is_v4()) ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &kOff, sizeof kOff);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof kOn);
  if (::bind(socket.get(), reinterpret_cast<sockaddr*>(&storage), length) != 0 ||
      ::listen(socket.get(), 4096) != 0) {
    socket.reset();
  }
  return socket;
}

Fd open_tcp_listener(bool loopback_only, int first_port, int last_port) {
  // One dual-stack socket serves both families, where the kernel has IPv6 at all.
  const bool dual = !loopback_only && Fd(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const IpAddress address = *IpAddress::parse(loopback_only ? "127.0.0.1"
                                              : dual        ? "::"
                                                            : "0.0.0.0");
  for (int port = first_port;; ++port) {
    if (Fd socket = try_to_listen(address, port)) return socket;
    if (first_port == 0) fail_errno("cannot listen on a TCP port");
    if (port >= last_port) {
      fail_errno("cannot listen on any port from ", first_port, " to ", last_port,
                 " (each rank of a host needs one)");
    }
  }
}

uint16_t bound_port(int socket) {
  sockaddr_in6 address{};  // The port has the same offset in both families.
  socklen_t length = sizeof address;
  if (::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    fail_errno("cannot read a socket's port");
  }
  return ntohs(address.sin6_port);
}

Fd start_connecting(const IpAddress& address, uint16_t port) {
  sockaddr_storage target;
  const socklen_t length = address.to_sockaddr(port, target);
  Fd socket(::socket(target.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail_errno("cannot create a socket");
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&target), length) != 0 &&
      errno != EINPROGRESS) {
    fail(ErrorKind::system, errno_text(errno));
  }
  return socket;
}

}  // namespace hvd
