#pragma once

#include "runtime/transport/control_links.h"
#include "runtime/transport/remote_peers.h"

namespace hvd {

// All that a collective sees of its process group. Only the thread that holds the progress lock
// uses it. Every wait in it ends with data, at its deadline, or by throwing why the group failed.
struct Peers {
  Peers(const Layout& its_layout, const PeerTable& its_table, const Settings& its_settings,
        NodeHandles handles, FailureHandler& failures, const ConnectLink& connect)
      : layout(its_layout),
        table(its_table),
        settings(its_settings),
        local(layout, settings, table.oversubscribed, std::move(handles), failures),
        remote(local, failures, connect),
        control(layout, failures) {}

  const Layout& layout;
  const PeerTable& table;
  const Settings& settings;
  // All ranks must change it between the same two batches, when none uses the staging buffer.
  Tuning tuning = settings.tuning;

  LocalPeers local;      // The ranks of this node, through shared memory.
  RemotePeers remote;    // Data to and from the ranks of other nodes.
  ControlLinks control;  // Short messages between the nodes' leaders.
};

}  // namespace hvd
