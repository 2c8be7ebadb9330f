#include "daemon/host.h"

#include "agent/cores.h"
#include "agent/gpus.h"
#include "common/resolver.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "config/text/values.h"

namespace hvd {
namespace {

struct OfferedGpus {
  std::vector<std::string> names;
  std::vector<Cpus> near;
};

OfferedGpus gpus_to_offer(const AgentSpec& spec) {
  if (spec.gpus && spec.gpus->empty()) return {};
  Environment environment = current_environment();
  if (spec.gpus) environment[kVisibleGpus] = join(*spec.gpus, ",");
  const Gpus found = find_gpus(environment);
  if (found.driver_broken) {
    fail(ErrorKind::system, "NVIDIA's driver does not work (", found.driver,
         "); repair it, or give --gpus none");
  }
  if (spec.gpus && found.count != std::ssize(*spec.gpus)) {
    reject("this host lacks some of the GPUs ", join(*spec.gpus, ","), " (driver: ", found.driver,
           ')');
  }
  // The driver takes the variable's entries in order, up to the first that it does not know.
  std::vector<std::string> gpus = split_list(value_of(environment, kVisibleGpus));
  while (std::ssize(gpus) < found.count) gpus.push_back(cat(gpus.size()));
  gpus.resize(found.count);
  std::vector<Cpus> near;
  near.reserve(gpus.size());
  for (const std::string& address : found.pci_addresses) near.push_back(cpus_near(address));
  return {gpus, near};
}

}  // namespace

ResourcePool make_resource_pool(const AgentSpec& spec) {
  const auto [gpus, near] = gpus_to_offer(spec);
  const Cpus cpus = allowed_cpus();
  const int slots = spec.slots.value_or(static_cast<int>(gpus.empty() ? cpus.size() : gpus.size()));
  return {divide_among_slots(find_processors(cpus), near, slots), gpus};
}

Fd listen_at(const ListenAddress& address) {
  std::vector<IpAddress> candidates{*IpAddress::parse("::"), *IpAddress::parse("0.0.0.0")};
  if (!address.host.empty()) candidates = resolve_host(address.host);
  if (candidates.empty()) {
    fail(ErrorKind::system, "cannot listen at ", in_quotes(address.host), ": it does not resolve");
  }
  for (const IpAddress& candidate : candidates) {
    if (Fd socket = try_to_listen(candidate, address.port)) return socket;
    if (errno == EADDRINUSE) break;
  }
  fail_errno("cannot listen on port ", address.port, address.host.empty() ? "" : " of ",
             address.host);
}

std::string address_of(const Fd& listener) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* generic = reinterpret_cast<sockaddr*>(&storage);
  ::getsockname(listener.get(), generic, &size);
  const IpAddress address = IpAddress::from_sockaddr(generic).value_or(IpAddress());
  const std::string host = address.is_v4() ? address.text() : cat('[', address.text(), ']');
  return cat(address == IpAddress() ? "" : host, ':', bound_port(listener.get()));
}

}  // namespace hvd
