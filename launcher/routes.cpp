#include "launcher/routes.h"

#include <algorithm>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/log.h"

namespace hvd {
namespace {

// The addresses that the most neighbours reached: a link to only one of them is not enough.
std::vector<pb::Address> best_addresses(const pb::Listener& listener,
                                        const std::vector<int>& hits) {
  std::vector<pb::Address> best;
  for (int i = 0; i < listener.addresses_size(); ++i) {
    if (hits[i] > 0 && hits[i] == std::ranges::max(hits)) best.push_back(listener.addresses(i));
  }
  return best;
}

// Each host is probed by its two neighbours in a ring, so the work grows with the job.
std::vector<std::vector<pb::Address>> probe_ring(Cluster& cluster, const std::vector<int>& ring,
                                                 const std::vector<std::string>& names) {
  std::vector<std::vector<int>> targets(cluster.size());
  std::vector<std::vector<int>> hits(cluster.size());
  for (size_t i = 0; i < ring.size(); ++i) {
    targets[ring[i]] = {ring[(i + 1) % ring.size()], ring[(i + ring.size() - 1) % ring.size()]};
    if (ring.size() == 2) targets[ring[i]].pop_back();
    hits[ring[i]].resize(cluster.report(ring[i]).listener().addresses_size());
  }
  const std::vector<pb::Probed> results = cluster.probe(targets);
  bool warned = false;
  for (const int host : ring) {
    for (int i = 0; i < results[host].targets_size(); ++i) {
      const int target = targets[host][i];
      const auto& reached = results[host].targets(i).addresses();
      for (const int address : reached) ++hits[target].at(address);
      // Not an error: the command may need no network, and the runtime has a message of its own.
      if (!reached.empty() || std::exchange(warned, true)) continue;
      const Obstacle obstacle =
          no_route(names[host], names[target], cluster.report(target).listener());
      log_warning(with_fix(obstacle.text, obstacle.fix));
    }
  }
  std::vector<std::vector<pb::Address>> reachable(cluster.size());
  for (const int host : ring) {
    reachable[host] = best_addresses(cluster.report(host).listener(), hits[host]);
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

std::vector<Environment> network_variables(Cluster& cluster, const JobSpec& spec,
                                           const Placement& placement) {
  std::vector<int> ring;
  for (int host = 0; host < cluster.size(); ++host) {
    if (!placement.ranks_on[host].empty()) ring.push_back(host);
  }
  pb::Address loopback;
  loopback.set_interface("lo");
  loopback.set_ip("127.0.0.1");
  const bool one_machine = ring.size() == 1 || std::ranges::all_of(ring, [&](int host) {
                             return cluster.is_local(host);
                           });
  const auto reachable = one_machine ? std::vector(cluster.size(), std::vector{loopback})
                                     : probe_ring(cluster, ring, placement.host_names);
  std::vector<Environment> variables(cluster.size());
  for (const int host : ring) {
    Environment& own = variables[host];
    if (spec.torch_env) {
      const auto& master = reachable[ring[0]];
      own["MASTER_ADDR"] = master.empty() ? placement.host_names[ring[0]] : master[0].ip();
      own["MASTER_PORT"] = cat(cluster.report(ring[0]).free_port());
    }
    if (reachable[host].empty()) continue;
    own["NCCL_SOCKET_IFNAME"] = nccl_list(reachable[host], cluster.report(host));
    if (spec.torch_env) own["GLOO_SOCKET_IFNAME"] = reachable[host][0].interface();
  }
  return variables;
}

Environment unprobed_network_variables(const pb::Prepared& report) {
  const auto& addresses = report.listener().addresses();
  if (addresses.empty()) return {};
  return {{"NCCL_SOCKET_IFNAME", nccl_list({addresses.begin(), addresses.end()}, report)}};
}

Obstacle no_route(const std::string& from, const std::string& to, const pb::Listener& listener) {
  std::vector<std::string> addresses;
  for (const pb::Address& address : listener.addresses()) addresses.push_back(address.ip());
  return {cat(from, " cannot connect to ", to, " (tried port ", listener.port(), " at ",
              addresses.empty() ? "no address" : some_of(addresses), ')'),
          "open a range of TCP ports between the hosts and give it as --port-range, or check "
          "--network-interfaces"};
}

}  // namespace hvd
