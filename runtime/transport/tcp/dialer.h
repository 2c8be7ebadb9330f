#pragma once

#include <span>
#include <vector>

#include "runtime/base/socket.h"
#include "runtime/transport/peer_table.h"
#include "runtime/transport/tcp/handshake.h"

namespace hvd {

// Returns the peer's addresses in the order worth trying: those on one of our subnets first, and
// IPv4 before IPv6. One that we hold too, such as a container bridge's, would lead back here.
std::vector<IpAddress> candidate_addresses(std::span<const IpAddress> theirs,
                                           std::span<const InterfaceAddress> mine);

struct DialLimits {
  Duration timeout;
  Duration silence;  // As in tune_tcp.
  // The peer has been here before. If its kernel accepts the connection, the process is only
  // stopped or busy, and is waited for without a limit.
  std::optional<IpAddress> known_address;
  bool ends_at_refusal = false;  // After the known address has refused, no other is waited for.
};

struct Answer {
  Connection connection;
  LinkReply reply;
};

// Its text says what happened at each address.
struct DialFailure : PeerUnreachable {
  enum class Cause { no_answer, refused, interrupted };

  DialFailure(int peer, const std::string& text, Cause its_cause, bool is_cut_off)
      : PeerUnreachable(peer, text), cause(its_cause), was_cut_off(is_cut_off) {}
  Cause cause;       // Something else that answers on the peer's port counts as a refusal.
  bool was_cut_off;  // A handshake began, and was broken off or went wrong.
};

// Makes an authenticated request of `peer`. An address that is slow to answer does not hold up the
// next. Throws DialFailure if none leads to the peer.
Answer dial(const PeerTable& table, int peer, const LinkRequest& request, const DialLimits& limits,
            const CancelCheck& check_cancel);

}  // namespace hvd
