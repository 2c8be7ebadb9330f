#include "runtime/transport/process_group.h"

#include <set>
#include <thread>

#include "common/local_socket.h"
#include "runtime/transport/tcp/acceptor.h"
#include "runtime/transport/tcp/dialer.h"

namespace hvd {
namespace {

// The fan-out of the notice tree within a node. If all ranks were the leader's children, a few
// process sets of a large host would use up its descriptors.
constexpr int kLocalBranches = 16;

void send_handles(const Descriptor& socket, const NodeHandles& handles, const std::string& receiver,
                  const CancelCheck& check_cancel) {
  const std::array fds{handles.memory.get(), handles.leader_event.get(),
                       handles.descriptor_socket.write_end.get(),
                       handles.descriptor_socket.read_end.get()};
  while (!send_descriptors(socket.get(), fds)) {
    if (errno == EPIPE || errno == ECONNRESET) {
      fail(ErrorKind::aborted, receiver, " left before it was given its host's shared memory");
    }
    // The limit on open files also holds for all that a user's processes have sent each other and
    // not yet received.
    if (errno != ETOOMANYREFS) fail_errno("cannot pass shared memory to ", receiver);
    check_cancel();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

NodeHandles receive_handles(const Descriptor& socket, int sender_rank, const std::string& sender,
                            const CancelCheck& check_cancel) {
  constexpr size_t kCount = 4;
  wait_for_socket(socket, POLLIN, check_cancel);
  DescriptorMessage message = receive_descriptors(socket.get(), kCount, 1);
  if (message.text.empty()) {
    throw PeerUnreachable(sender_rank, cat(sender, " left before it shared its host's memory"));
  }
  if (message.descriptors.size() != kCount) {
    fail(ErrorKind::system, "cannot receive shared memory: too many open files (see ulimit -n)");
  }
  auto fd = message.descriptors.begin();
  const auto next = [&] { return Descriptor(std::move(*fd++), "receive a descriptor"); };
  return {.memory = next(),
          .leader_event = EventFd(next()),
          .descriptor_socket = {.write_end = next(), .read_end = next()}};
}

}  // namespace

ProcessGroup::ProcessGroup(const TransportContext& context, uint64_t context_id,
                           std::vector<int> ranks, const CancelCheck& check_cancel)
    : context_(context),
      context_id_(context_id),
      layout_(context.peer_table, std::move(ranks)),
      failures_(layout_, context.peer_table, context.reactor, context.settings.failure_timeout) {
  std::map<int, LinkPtr> control_links = connect_leaders(check_cancel);
  peers_.emplace(layout_, context.peer_table, context.settings, share_memory(check_cancel),
                 failures_, [this](int group_rank, LinkPurpose purpose, const CancelCheck& check) {
                   return make_tcp_link(connect(group_rank, purpose, check));
                 });
  for (auto& [node, link] : control_links) peers_->control.add(node, std::move(link));
}

void ProcessGroup::listen(FailureMonitor::Hooks hooks) {
  const auto after_waking = [this](const auto& hook) {
    return [this, hook](const auto&... arguments) {
      peers_->local.wake_self();
      hook(arguments...);
    };
  };
  hooks.on_wake_up = after_waking(hooks.on_wake_up);
  hooks.on_abort_notice = after_waking(hooks.on_abort_notice);
  hooks.last_sequence_of = [this](int group_rank) {
    if (layout_.node_of[group_rank] != layout_.node) return AbortNotice::kUnknownSequence;
    return peers_->local.region().flags(layout_.local_index_of(group_rank)).sequence.load();
  };
  failures_.listen(std::move(hooks));
}

// The higher rank dials. Dialling needs only the peer's reactor, so no order of calls deadlocks.
Descriptor ProcessGroup::connect(int group_rank, LinkPurpose purpose,
                                 const CancelCheck& check_cancel) {
  const Duration timeout = settings().failure_timeout;
  const LinkId id{context_id_, purpose, layout_.ranks[std::max(group_rank, layout_.group_rank)]};
  Descriptor socket =
      group_rank < layout_.group_rank
          ? dial(context_.peer_table, layout_.ranks[group_rank], id, timeout, check_cancel)
          : context_.acceptor.await(id, check_cancel);
  if (layout_.node_of[group_rank] != layout_.node) tune_tcp(socket, purpose, timeout);
  return socket;
}

// Makes the notice tree between the nodes, and returns the control links by node.
std::map<int, LinkPtr> ProcessGroup::connect_leaders(const CancelCheck& check_cancel) {
  if (!layout_.is_leader()) return {};
  // The set is in ascending order, so all dialling is done before any waiting.
  std::set<std::pair<int, LinkPurpose>> wanted;
  if (layout_.node > 0) wanted.emplace((layout_.node - 1) / 2, LinkPurpose::notices);
  for (const int child : {2 * layout_.node + 1, 2 * layout_.node + 2}) {
    if (child < layout_.nodes()) wanted.emplace(child, LinkPurpose::notices);
  }
  for (int distance = 1; distance < layout_.nodes(); distance *= 2) {
    wanted.emplace(layout_.node_at(distance), LinkPurpose::control);
    wanted.emplace(layout_.node_at(-distance), LinkPurpose::control);
  }
  std::map<int, LinkPtr> control_links;
  for (const auto& [node, purpose] : wanted) {
    const int leader = layout_.members[node][0];
    Descriptor socket = connect(leader, purpose, check_cancel);
    if (purpose == LinkPurpose::notices) {
      failures_.add_neighbour(leader, std::move(socket));
    } else {
      control_links.emplace(node, make_tcp_link(std::move(socket)));
    }
  }
  return control_links;
}

// The sockets that carry the handles stay on as the local branches of the notice tree.
NodeHandles ProcessGroup::share_memory(const CancelCheck& check_cancel) {
  const std::vector<int>& local = layout_.local();
  NodeHandles handles;
  if (layout_.is_leader()) {
    handles.memory = SharedRegion::create(layout_, settings());
    if (local.size() > 1) handles.descriptor_socket = DescriptorSocket::create();
  } else {
    const int parent = local[(layout_.local_index - 1) / kLocalBranches];
    Descriptor socket = connect(parent, LinkPurpose::notices, check_cancel);
    handles = receive_handles(socket, layout_.ranks[parent], describe(parent), check_cancel);
    failures_.add_neighbour(parent, std::move(socket));
  }
  const int first = kLocalBranches * layout_.local_index + 1;
  for (int i = first; i < std::min(first + kLocalBranches, layout_.local_size()); ++i) {
    Descriptor socket = connect(local[i], LinkPurpose::notices, check_cancel);
    send_handles(socket, handles, describe(local[i]), check_cancel);
    failures_.add_neighbour(local[i], std::move(socket));
  }
  return handles;
}

}  // namespace hvd
