#pragma once

#include "runtime/transport/failure/failure_monitor.h"
#include "runtime/transport/peers.h"

namespace hvd {

class Acceptor;
class TcpTransport;

// What the process groups of one generation share.
struct TransportContext {
  const Settings& settings;
  const PeerTable& peer_table;
  Reactor& reactor;
  Acceptor& acceptor;
  TcpTransport& tcp;
};

// The ranks of one process set, connected. This is where the transports are chosen and put
// together: shared memory within a node, TCP between nodes, and a notice tree over all ranks.
// Groups share no link, so they progress independently.
class ProcessGroup {
 public:
  // Collective. `context_id` tells this group's connections from other groups'.
  ProcessGroup(const TransportContext& context, uint64_t context_id, std::vector<int> ranks,
               const CancelCheck& check_cancel);
  ~ProcessGroup();
  // Starts reading notices. The group sets last_sequence_of, and wakes its own waits.
  void listen(FailureMonitor::Hooks hooks);

  [[nodiscard]] uint64_t context_id() const { return context_id_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Settings& settings() const { return context_.settings; }
  [[nodiscard]] std::string describe(int group_rank) const {
    return context_.peer_table.describe(layout_.ranks[group_rank]);
  }
  Peers& peers() { return *peers_; }
  FailureMonitor& failures() { return failures_; }

  // Call after each round and each batch: see AbortNotice.
  void advance_sequence() {
    peers_->remote.drain();
    peers_->local.my_flags().sequence.store(failures_.advance_sequence(),
                                            std::memory_order_release);
  }

 private:
  LinkPtr connect(int group_rank, LinkPurpose purpose, const CancelCheck& check_cancel);
  Descriptor connect_locally(int group_rank, const CancelCheck& check_cancel);
  std::map<int, LinkPtr> connect_leaders(const CancelCheck& check_cancel);
  NodeHandles share_memory(const CancelCheck& check_cancel);

  TransportContext context_;
  uint64_t context_id_;
  Layout layout_;
  bool is_listening_ = false;  // Under the reactor's lock.
  std::optional<Peers> peers_;
  FailureMonitor failures_;  // It is last, so that no notice arrives while the rest is destroyed.
};

}  // namespace hvd
