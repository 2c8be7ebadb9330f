// IP addresses, and the addresses of this host's interfaces.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hvd {

// IPv4 addresses are held in their IPv6-mapped form, so one comparison serves both families.
class IpAddress {
 public:
  static std::optional<IpAddress> parse(const std::string& text);
  static std::optional<IpAddress> from_sockaddr(const sockaddr* address);

  [[nodiscard]] bool is_v4() const;
  [[nodiscard]] bool is_loopback() const;
  // `prefix` counts bits in the address's own family, as in 10.1.0.0/16.
  [[nodiscard]] bool in_subnet(const IpAddress& network, int prefix) const;
  [[nodiscard]] std::string text() const;
  socklen_t to_sockaddr(uint16_t port, sockaddr_storage& out) const;

  bool operator==(const IpAddress&) const = default;

 private:
  std::array<uint8_t, 16> bytes_{};
};

struct InterfaceAddress {
  std::string interface;
  IpAddress address;
  int prefix = 0;
};

// The addresses of all interfaces that are up, loopback included. Link-local IPv6 addresses are
// left out: they mean nothing on another host without its own scope id.
std::vector<InterfaceAddress> interface_addresses();

std::string host_name();

}  // namespace hvd
