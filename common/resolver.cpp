#include "common/resolver.h"

#include <netdb.h>

#include <algorithm>
#include <memory>

namespace hvd {

std::vector<IpAddress> resolve_host(const std::string& name) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(name.c_str(), nullptr, &wanted, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(first, &::freeaddrinfo);
  std::vector<IpAddress> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const auto address = IpAddress::from_sockaddr(entry->ai_addr);
    if (address && std::ranges::count(addresses, *address) == 0) addresses.push_back(*address);
  }
  return addresses;
}

}  // namespace hvd
