// What holds for hosts, whichever parser they come from.
#pragma once

#include <set>
#include <tuple>
#include <vector>

#include "config/job_spec.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {

// It can be an argument of ssh, which may put it into a shell command.
inline bool is_harmless(const std::string& word) {
  constexpr const char* kSafe =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:%@";
  return word.size() <= 255 && !word.starts_with('-') &&
         word.find_first_not_of(kSafe) == std::string::npos;
}

inline void require_usable(const std::vector<Host>& hosts) {
  require(hosts.size() <= kMaxHosts, "too many hosts");
  std::set<std::tuple<std::string, std::string, int>> seen;
  for (const Host& host : hosts) {
    require(!host.name.empty() && is_harmless(host.name), "a bad name: ", host.name);
    require(is_harmless(host.user), "a bad user: ", host.user);
    const int slots = host.slots.value_or(1);
    require(slots >= 1 && slots <= kMaxRanksPerHost, host.name, " has ", slots, " slots");
    require(host.port >= 0 && host.port <= 65535, host.name, " has the port ", host.port);
    require(seen.emplace(host.name, host.user, host.port).second, host.name, " is there twice");
  }
}

}  // namespace hvd::fuzz
