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

// Opens an authenticated connection to `peer`. An address that is slow to answer does not hold up
// the next. Throws with what happened at each address if none leads to the peer within `timeout`.
Descriptor dial(const PeerTable& table, int peer, const LinkId& link, Duration timeout,
                const CancelCheck& check_cancel);

// Sets TCP_NODELAY, and keep-alive probes that break an idle connection once its peer has been
// silent for `timeout`.
void tune_tcp(const Descriptor& socket, LinkPurpose purpose, Duration timeout);

LinkPtr make_tcp_link(Descriptor socket);

}  // namespace hvd
