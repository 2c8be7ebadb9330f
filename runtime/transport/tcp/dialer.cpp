#include "runtime/transport/tcp/dialer.h"

#include <algorithm>

#include "common/address_race.h"
#include "common/tcp.h"

namespace hvd {
namespace {

// How long one address has before the next is tried beside it.
constexpr std::chrono::milliseconds kHeadStart{100};

// The client's side of the handshake on one socket.
struct Attempt {
  // Call when the socket is ready. Returns true once the link is established, and throws if it
  // cannot be.
  bool advance(const LinkId& link) {
    if (!std::exchange(said_hello, true)) {
      send(handshake.client_hello());
      return false;
    }
    const IoResult io = receive_some(socket, inbox, Handshake::kServerHelloBytes - inbox.size());
    if (io.error != 0) fail(ErrorKind::aborted, io.problem());
    if (inbox.size() < Handshake::kServerHelloBytes) return false;
    const std::optional<std::string> proof = handshake.client_proof(inbox, link);
    if (!proof) fail(ErrorKind::aborted, "answered by something else");
    send(*proof);
    return true;
  }

  // A few bytes always fit a new socket's buffer. A failed connect reports its error here.
  void send(const std::string& bytes) const {
    const IoResult io = send_some(socket, bytes);
    if (io.bytes != bytes.size()) fail(ErrorKind::aborted, io.problem());
  }

  Handshake handshake;
  Descriptor socket;
  bool said_hello = false;
  std::string inbox;
};

[[noreturn]] void unreachable(const PeerTable& table, int peer, bool is_local,
                              std::vector<std::string> reports) {
  if (reports.empty()) reports.emplace_back("it has no address that this host does not have too");
  throw PeerUnreachable(
      peer, cat(table.describe(table.rank), " cannot connect to ", table.describe(peer), " (",
                join(reports, "; "),
                is_local ? "). That rank has probably failed, and says why"
                         : "). If that rank is running, check firewalls and --network-interfaces"));
}

}  // namespace

std::vector<IpAddress> candidate_addresses(std::span<const IpAddress> theirs,
                                           std::span<const InterfaceAddress> mine) {
  std::vector<IpAddress> candidates;
  for (const IpAddress& address : theirs) {
    if (std::ranges::find(mine, address, &InterfaceAddress::address) == mine.end()) {
      candidates.push_back(address);
    }
  }
  std::ranges::stable_sort(candidates, {}, [&](const IpAddress& address) {
    const bool routed = std::ranges::none_of(mine, [&](const InterfaceAddress& own) {
      return address.in_subnet(own.address, own.prefix);
    });
    return std::pair(routed, !address.is_v4());
  });
  return candidates;
}

Descriptor dial(const PeerTable& table, int peer, const LinkId& link, Duration timeout,
                const CancelCheck& check_cancel) {
  const PeerAddress& target = table.by_rank[peer];
  const bool is_local = target.node == table.by_rank[table.rank].node;
  std::vector<IpAddress> addresses;
  std::vector<std::string> labels;
  if (is_local) {
    labels.emplace_back("its Unix socket");
  } else {
    addresses = target.on_my_network_stack
                    ? std::vector{*IpAddress::parse("127.0.0.1")}
                    : candidate_addresses(target.addresses, interface_addresses());
    for (const IpAddress& ip : addresses) labels.push_back(cat(ip.text(), " port ", target.port));
  }
  AddressRace race(labels.size(), kHeadStart);
  std::vector<Attempt> attempts;
  for (const Time deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    race.start_due([&](size_t i) {
      attempts.push_back({Handshake(table.secret, table.generation, peer)});
      attempts[i].socket = is_local
                               ? connect_unix(target.unix_name)
                               : Descriptor(start_connecting(addresses[i], target.port), "connect");
      race.watch(i, attempts[i].socket.get(), POLLOUT);
    });
    if (race.all_ended()) break;
    const std::vector<size_t> ready = race.wait(kCancelCheckInterval);
    if (ready.empty()) check_cancel();
    for (const size_t i : ready) {
      try {
        if (attempts[i].advance(link)) return std::move(attempts[i].socket);
        race.watch(i, attempts[i].socket.get(), POLLIN);
      } catch (const Error& error) {
        attempts[i].socket.close();
        race.end(i, error.what());
      }
    }
  }
  unreachable(table, peer, is_local, race.report(labels));
}

}  // namespace hvd
