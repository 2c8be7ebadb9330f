#pragma once

#include "runtime/base/settings.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/transport/peer_table.h"
#include "runtime/transport/tcp/acceptor.h"

namespace hvd {

// Starts listening, and learns how to reach every other rank. It is collective. A job on one node
// listens on no network address, and one on a single network stack only on loopback.
PeerTable discover_peers(const frames::Assignment& assignment, const Settings& settings,
                         Bootstrap& bootstrap, Acceptor& acceptor, const CancelCheck& check_cancel);

}  // namespace hvd
