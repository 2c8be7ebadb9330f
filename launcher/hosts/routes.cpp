#include "launcher/hosts/routes.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

std::vector<std::vector<pb::Address>> probe_ring(HostPool& pool, const std::vector<int>& ring,
                                                 const std::vector<std::string>& names) {
  RingProbe probe(pool, ring, {ring.begin(), ring.end()});
  const std::vector<pb::Probed> results = pool.probe(probe.targets());
  bool warned = false;
  for (const int host : ring) {
    for (const int target : probe.take_answer(host, results[host])) {
      // Not an error: the command may need no network, and the runtime has a message of its own.
      if (std::exchange(warned, true)) continue;
      const HostError obstacle =
          no_route(names[host], names[target], pool.report(target).listener());
      log_warning(with_fix(obstacle.text, obstacle.fix));
    }
  }
  std::vector<std::vector<pb::Address>> reachable(pool.size());
  for (const int host : ring) {
    reachable[host] = probe.reachable(host).value_or(std::vector<pb::Address>());
  }
  return reachable;
}

// NCCL takes each name as a prefix, unless the list starts with "=".
std::string nccl_list(const std::vector<pb::Address>& addresses, const pb::Prepared& report) {
  std::vector<std::string> names;
  bool exact = false;
  for (const pb::Address& address : addresses) {
    const std::string& name = address.interface();
    if (std::ranges::count(names, name) == 0) names.push_back(name);
    exact |= std::ranges::any_of(report.all_interfaces(), [&](const std::string& other) {
      return other != name && other.starts_with(name);
    });
  }
  return cat(exact ? "=" : "", join(names, ","));
}

}  // namespace

RingProbe::RingProbe(const HostPool& pool, const std::vector<int>& ring,
                     const std::set<int>& listening)
    : targets_(pool.size()) {
  for (const int host : listening) {
    const pb::Listener& listener = pool.report(host).listener();
    listening_[host] = {listener, std::vector<int>(listener.addresses_size())};
  }
  for (size_t i = 0; i < ring.size(); ++i) {
    std::vector<int>& targets = targets_[ring[i]];
    targets = {ring[(i + 1) % ring.size()], ring[(i + ring.size() - 1) % ring.size()]};
    targets.resize(std::min(targets.size(), ring.size() - 1));
    std::erase_if(targets, [&](int target) { return !listening.contains(target); });
  }
}

std::vector<int> RingProbe::take_answer(int host, const pb::Probed& answer) {
  std::vector<int> unreached;
  for (int i = 0; i < answer.targets_size(); ++i) {
    Target& target = listening_.at(targets_[host].at(i));
    target.tried = true;
    for (const int address : answer.targets(i).addresses()) ++target.hits.at(address);
    if (answer.targets(i).addresses().empty()) unreached.push_back(targets_[host][i]);
  }
  return unreached;
}

std::optional<std::vector<pb::Address>> RingProbe::reachable(int host) const {
  const auto& [listener, hits, tried] = listening_.at(host);
  if (!tried) return std::nullopt;
  std::vector<pb::Address> best;
  for (int i = 0; i < listener.addresses_size(); ++i) {
    if (hits[i] > 0 && hits[i] == std::ranges::max(hits)) best.push_back(listener.addresses(i));
  }
  return best;
}

std::vector<Environment> network_variables(HostPool& pool, const JobSpec& spec,
                                           const Placement& placement) {
  std::vector<int> ring;
  for (int host = 0; host < pool.size(); ++host) {
    if (!placement.ranks_on[host].empty()) ring.push_back(host);
  }
  const bool one_machine =
      ring.size() == 1 || std::ranges::all_of(ring, [&](int host) { return pool.is_local(host); });
  const auto reachable = one_machine ? std::vector(pool.size(), std::vector{loopback_address()})
                                     : probe_ring(pool, ring, placement.host_names);
  std::vector<Environment> variables(pool.size());
  for (const int host : ring) {
    Environment& own = variables[host];
    if (spec.sets_torch_env()) {
      const auto& master = reachable[ring[0]];
      own["MASTER_ADDR"] = master.empty() ? placement.host_names[ring[0]] : master[0].ip();
      own["MASTER_PORT"] = cat(pool.report(ring[0]).free_port());
    }
    if (reachable[host].empty()) continue;
    own.merge(nccl_variables(reachable[host], pool.report(host)));
    if (spec.sets_torch_env()) own["GLOO_SOCKET_IFNAME"] = reachable[host][0].interface();
  }
  return variables;
}

pb::Address loopback_address() {
  pb::Address loopback;
  loopback.set_interface("lo");
  loopback.set_ip("127.0.0.1");
  return loopback;
}

Environment nccl_variables(const std::vector<pb::Address>& addresses, const pb::Prepared& report) {
  if (addresses.empty()) return {};
  return {{kNcclInterfaces, nccl_list(addresses, report)}};
}

HostError no_route(const std::string& from, const std::string& to, const pb::Listener& listener) {
  std::vector<std::string> addresses;
  for (const pb::Address& address : listener.addresses()) addresses.push_back(address.ip());
  return {cat(from, " cannot connect to ", to, " (tried port ", listener.port(), " at ",
              addresses.empty() ? "no address" : some_of(addresses), ')'),
          "open a range of TCP ports between the hosts and give it as --port-range, or check "
          "--network-interfaces"};
}

}  // namespace hvd
