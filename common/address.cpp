#include "common/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::array<uint8_t, 12> kV4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

int prefix_length(const sockaddr* mask) {
  if (mask->sa_family == AF_INET) {
    return std::popcount(reinterpret_cast<const sockaddr_in*>(mask)->sin_addr.s_addr);
  }
  int bits = 0;
  for (const uint8_t byte : reinterpret_cast<const sockaddr_in6*>(mask)->sin6_addr.s6_addr) {
    bits += std::popcount(byte);
  }
  return bits;
}

bool is_link_local_v6(const sockaddr* address) {
  return address->sa_family == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

}  // namespace

std::optional<IpAddress> IpAddress::parse(const std::string& text) {
  IpAddress result;
  if (::inet_pton(AF_INET6, text.c_str(), result.bytes_.data()) == 1) return result;
  std::ranges::copy(kV4Prefix, result.bytes_.begin());
  if (::inet_pton(AF_INET, text.c_str(), &result.bytes_[12]) == 1) return result;
  return std::nullopt;
}

std::optional<IpAddress> IpAddress::from_sockaddr(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  IpAddress result;
  if (address->sa_family == AF_INET) {
    std::ranges::copy(kV4Prefix, result.bytes_.begin());
    std::memcpy(&result.bytes_[12], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  } else if (address->sa_family == AF_INET6) {
    std::memcpy(result.bytes_.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr,
                16);
  } else {
    return std::nullopt;
  }
  return result;
}

bool IpAddress::is_v4() const {
  return std::equal(kV4Prefix.begin(), kV4Prefix.end(), bytes_.begin());
}

bool IpAddress::is_loopback() const {
  if (is_v4()) return bytes_[12] == 127;
  return std::memcmp(bytes_.data(), &in6addr_loopback, bytes_.size()) == 0;
}

bool IpAddress::in_subnet(const IpAddress& network, int prefix) const {
  if (is_v4() != network.is_v4()) return false;
  int bits = is_v4() ? prefix + 96 : prefix;
  for (size_t i = 0; i < bytes_.size() && bits > 0; ++i, bits -= 8) {
    if ((bytes_[i] ^ network.bytes_[i]) >> std::max(0, 8 - bits) != 0) return false;
  }
  return true;
}

std::string IpAddress::text() const {
  char text[INET6_ADDRSTRLEN] = "";
  ::inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes_[is_v4() ? 12 : 0], text, sizeof text);
  return text;
}

socklen_t IpAddress::to_sockaddr(uint16_t port, sockaddr_storage& out) const {
  out = {};
  if (is_v4()) {
    auto& v4 = reinterpret_cast<sockaddr_in&>(out);
    v4.sin_family = AF_INET;
    v4.sin_port = htons(port);
    std::memcpy(&v4.sin_addr, &bytes_[12], 4);
    return sizeof v4;
  }
  auto& v6 = reinterpret_cast<sockaddr_in6&>(out);
  v6.sin6_family = AF_INET6;
  v6.sin6_port = htons(port);
  std::memcpy(&v6.sin6_addr, bytes_.data(), 16);
  return sizeof v6;
}

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_errno("cannot list network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, &::freeifaddrs);
  std::vector<InterfaceAddress> result;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto address = IpAddress::from_sockaddr(entry->ifa_addr);
    if (!address || (entry->ifa_flags & IFF_UP) == 0 || is_link_local_v6(entry->ifa_addr)) continue;
    const int prefix = entry->ifa_netmask != nullptr ? prefix_length(entry->ifa_netmask) : 128;
    result.push_back({entry->ifa_name, *address, prefix});
  }
  return result;
}

std::string host_name() {
  char name[256] = "";
  if (::gethostname(name, sizeof name - 1) != 0) fail_errno("cannot read the host name");
  return name;
}

}  // namespace hvd
