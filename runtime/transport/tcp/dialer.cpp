#include "runtime/transport/tcp/dialer.h"

#include <poll.h>

#include <algorithm>

#include "common/error.h"

namespace hvd {
namespace {

// How long one address has before the next is tried beside it.
constexpr std::chrono::milliseconds kHeadStart{100};

// One try at one address, from connecting to the end of the handshake.
class Attempt {
 public:
  Attempt(std::string label, Handshake handshake)
      : label_(std::move(label)), handshake_(std::move(handshake)) {}

  void start(const std::function<Descriptor()>& connect) {
    try {
      socket_ = connect();
    } catch (const Error& error) {
      problem_ = error.what();
    }
  }

  [[nodiscard]] bool alive() const { return static_cast<bool>(socket_); }
  [[nodiscard]] pollfd interest() const {
    return {socket_.get(), static_cast<short>(said_hello_ ? POLLIN : POLLOUT), 0};
  }
  [[nodiscard]] std::string report() const { return cat(label_, ": ", problem_); }
  Descriptor take() { return std::move(socket_); }

  // Call when the socket is ready. True once the link is established.
  bool advance(const LinkId& link) {
    if (!said_hello_) {
      said_hello_ = true;
      send(handshake_.client_hello());
      return false;
    }
    const IoResult io =
        receive_some(socket_, answer_, Handshake::kServerHelloBytes - answer_.size());
    if (io.error != 0) give_up(io.problem());
    if (answer_.size() < Handshake::kServerHelloBytes) return false;
    if (const auto client_proof = handshake_.client_proof(answer_, link)) {
      send(*client_proof);
    } else {
      give_up("answered by something else");
    }
    return alive();
  }

 private:
  // A few bytes always fit a new socket's buffer. A failed connect reports its error here.
  void send(const std::string& bytes) {
    const IoResult io = send_some(socket_, bytes);
    if (io.bytes != bytes.size()) give_up(io.problem());
  }
  void give_up(std::string problem) {
    problem_ = std::move(problem);
    socket_.close();
  }

  std::string label_;
  Handshake handshake_;
  Descriptor socket_;
  bool said_hello_ = false;
  std::string answer_;
  std::string problem_ = "no answer";
};

struct Target {
  std::string label;
  std::function<Descriptor()> connect;
};

std::vector<Target> targets_for(const PeerAddress& peer, const PeerAddress& me) {
  if (peer.node == me.node) {
    return {{"its Unix socket", [&peer] { return connect_unix(peer.unix_name); }}};
  }
  const std::vector<IpAddress> addresses =
      peer.on_my_network_stack ? std::vector{*IpAddress::parse("127.0.0.1")}
                               : candidate_addresses(peer.addresses, interface_addresses());
  std::vector<Target> targets;
  targets.reserve(addresses.size());
  for (const IpAddress& address : addresses) {
    targets.push_back({cat(address.text(), " port ", peer.port),
                       [address, &peer] { return start_connecting(address, peer.port); }});
  }
  return targets;
}

[[noreturn]] void unreachable(const PeerTable& peer_table, int peer,
                              const std::vector<Attempt>& attempts) {
  std::vector<std::string> reports;
  reports.reserve(attempts.size());
  for (const Attempt& attempt : attempts) reports.push_back(attempt.report());
  if (reports.empty()) reports.emplace_back("it has no address that this host does not have too");
  const bool is_local = peer_table.by_rank[peer].node == peer_table.by_rank[peer_table.rank].node;
  throw PeerUnreachable(
      peer, cat(peer_table.describe(peer_table.rank), " cannot connect to ",
                peer_table.describe(peer), " (", join(reports, "; "),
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

Descriptor dial(const PeerTable& peer_table, int peer, const LinkId& link, Duration timeout,
                const CancelCheck& check_cancel) {
  const std::vector<Target> targets =
      targets_for(peer_table.by_rank[peer], peer_table.by_rank[peer_table.rank]);
  std::vector<Attempt> attempts;
  const Time deadline = Clock::now() + timeout;
  Time next_start = Clock::now();
  while (Clock::now() < deadline) {
    const bool any_alive = std::ranges::any_of(attempts, &Attempt::alive);
    if (attempts.size() < targets.size() && (!any_alive || Clock::now() >= next_start)) {
      const Target& target = targets[attempts.size()];
      attempts.emplace_back(target.label, Handshake(peer_table.secret, peer_table.generation, peer))
          .start(target.connect);
      next_start = Clock::now() + kHeadStart;
      continue;
    }
    if (!any_alive) break;

    std::vector<pollfd> interests(attempts.size());
    std::ranges::transform(attempts, interests.begin(), &Attempt::interest);
    if (::poll(interests.data(), interests.size(), kCancelCheckInterval.count()) <= 0)
      check_cancel();
    for (size_t i = 0; i < attempts.size(); ++i) {
      if (interests[i].revents != 0 && attempts[i].advance(link)) return attempts[i].take();
    }
  }
  unreachable(peer_table, peer, attempts);
}

}  // namespace hvd
