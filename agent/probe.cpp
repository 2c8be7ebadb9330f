#include "agent/probe.h"

#include <algorithm>
#include <chrono>

#include "agent/problems.h"
#include "common/address_race.h"
#include "common/error.h"
#include "common/io.h"
#include "common/random.h"
#include "common/tcp.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kTimeToReach{5000};
// Once every target has answered somewhere, for its other addresses to do the same.
constexpr milliseconds kTimeForOthers{20};

struct ProbeAttempt {
  int target;
  int address;
  Fd socket;
};

}  // namespace

std::vector<InterfaceAddress> offered_addresses(const pb::Prepare& request) {
  const std::vector<std::string> patterns(request.interfaces().begin(), request.interfaces().end());
  std::vector<InterfaceAddress> addresses = interface_addresses();
  std::erase_if(addresses, [&](const InterfaceAddress& own) {
    return own.address.is_loopback() || !is_allowed(patterns, own);
  });
  return addresses;
}

ProbeListener::ProbeListener(EventLoop& loop, const pb::Prepare& request, pb::Prepared& report)
    : token_(random_hex(8)) {
  const std::vector<std::string> patterns(request.interfaces().begin(), request.interfaces().end());
  pb::Listener& listener = *report.mutable_listener();
  std::vector<std::string> all;
  for (const InterfaceAddress& own : interface_addresses()) {
    report.add_all_interfaces(own.interface);
    all.push_back(cat(own.interface, ' ', own.address.text()));
  }
  for (const InterfaceAddress& own : offered_addresses(request)) {
    pb::Address& address = *listener.add_addresses();
    address.set_interface(own.interface);
    address.set_ip(own.address.text());
  }
  // Without patterns, the launcher warns of it if the hosts turn out to be several machines.
  if (listener.addresses().empty() && !patterns.empty() &&
      patterns != std::vector<std::string>{"lo"}) {
    add_problem(report, Severity::cannot_start, cat("no interface matches ", join(patterns, ",")),
                cat("it has ", join(all), ", which --network-interfaces chooses from"));
  }
  socket_ = Watched(loop, open_tcp_listener(false, request.first_port(), request.last_port()));
  listener.set_port(bound_port(socket_.get()));
  listener.set_token(token_);
  answer();
}

void ProbeListener::answer() {
  while (const Fd client{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    write_all(client.get(), token_);
  }
  socket_.when_readable([this] { answer(); });
}

pb::Probed probe_targets(const pb::Probe& request) {
  pb::Probed result;
  std::vector<ProbeAttempt> attempts;
  for (int target = 0; target < request.targets_size(); ++target) {
    result.add_targets();
    const pb::Listener& listener = request.targets(target);
    for (int address = 0; address < listener.addresses_size(); ++address) {
      attempts.push_back({target, address, Fd()});
    }
  }
  AddressRace race(attempts.size());
  race.start_due([&](size_t i) {
    auto& [target, address, socket] = attempts[i];
    const pb::Listener& listener = request.targets(target);
    const auto ip = IpAddress::parse(listener.addresses(address).ip());
    if (!ip) fail(ErrorKind::system, "a host has offered something other than an address");
    socket = start_connecting(*ip, static_cast<uint16_t>(listener.port()));
    // Closing with a reset leaves no TIME_WAIT on a port that a rank is about to want.
    const linger reset{.l_onoff = 1, .l_linger = 0};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    race.watch(i, socket.get(), POLLIN);
  });
  const auto start = Clock::now();
  for (auto deadline = start + kTimeToReach; !race.all_ended() && Clock::now() < deadline;) {
    for (const size_t i : race.wait(std::chrono::ceil<milliseconds>(deadline - Clock::now()))) {
      auto& [target, address, socket] = attempts[i];
      if (read_some(socket.get()) == request.targets(target).token()) {
        result.mutable_targets(target)->add_addresses(address);
      }
      socket.reset();
      race.end(i);
    }
    const auto answered = [](const auto& target) { return !target.addresses().empty(); };
    if (std::ranges::all_of(result.targets(), answered)) {
      deadline = std::min(deadline, Clock::now() + (Clock::now() - start) + kTimeForOthers);
    }
  }
  return result;
}

int find_free_port(int first_port, int last_port) {
  for (int port = last_port;; --port) {
    try {
      return bound_port(open_tcp_listener(false, port, port).get());
    } catch (const Error&) {
      if (port <= first_port) throw;
    }
  }
}

}  // namespace hvd
