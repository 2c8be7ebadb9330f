#pragma once

#include "runtime/base/settings.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/transport/peer_table.h"
#include "runtime/transport/tcp/acceptor.h"

namespace hvd {

// Collective: starts listening, and learns how to reach every other rank. A job on one node listens
// on no network address, and one on a single network stack only on loopback.
Directory form_directory(const frames::Assignment& assignment, const Settings& settings,
                         Rendezvous& rendezvous, Switchboard& switchboard,
                         const Checkpoint& checkpoint);

}  // namespace hvd
