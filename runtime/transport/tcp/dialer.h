#pragma once

#include <span>
#include <vector>

#include "common/error.h"
#include "runtime/base/socket.h"
#include "runtime/transport/peer_table.h"
#include "runtime/transport/tcp/handshake.h"

namespace hvd {

// The peer's addresses in the order worth trying: those on one of our subnets first, and IPv4
// before IPv6. One that we hold too, such as a container bridge's, would lead back here.
std::vector<IpAddress> candidate_addresses(std::span<const IpAddress> theirs,
                                           std::span<const InterfaceAddress> mine);

struct PeerUnreachable : Error {
  PeerUnreachable(int peer, const std::string& text)
      : Error(ErrorKind::aborted, text), rank(peer) {}

  int rank;
};

// Opens an authenticated connection to `peer`. An address that is slow to answer does not hold up
// the next. Throws with what happened at each address if none leads to the peer within `timeout`.
Descriptor dial(const PeerTable& peer_table, int peer, const LinkId& link, Duration timeout,
                const CancelCheck& check_cancel);

}  // namespace hvd
