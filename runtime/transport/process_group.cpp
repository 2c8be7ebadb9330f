#include "runtime/transport/process_group.h"

#include <set>
#include <thread>

#include "common/local_socket.h"
#include "runtime/transport/shm/unix_link.h"
#include "runtime/transport/tcp/tcp_transport.h"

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
                 failures_, std::bind_front(&ProcessGroup::connect, this));
  for (auto& [node, link] : control_links) peers_->control.add(node, std::move(link));
}

ProcessGroup::~ProcessGroup() {
  const auto guard = context_.reactor.lock();
  is_listening_ = false;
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
  const auto guard = context_.reactor.lock();
  is_listening_ = true;
  failures_.listen(std::move(hooks));
}

LinkPtr ProcessGroup::connect(int group_rank, LinkPurpose purpose,
                              const CancelCheck& check_cancel) {
  const auto wake = [this] {
    if (!is_listening_) return;
    failures_.interrupt_sleep();
    peers_->local.wake_self();
  };
  return context_.tcp.connect(layout_.ranks[group_rank], context_id_, purpose, wake, check_cancel);
}

// The higher rank dials. Dialling needs only the peer's reactor, so no order of calls deadlocks.
Descriptor ProcessGroup::connect_locally(int group_rank, const CancelCheck& check_cancel) {
  const PeerTable& table = context_.peer_table;
  const int peer = layout_.ranks[group_rank];
  const LinkId id{context_id_, LinkPurpose::notices, std::max(peer, table.rank),
                  std::min(peer, table.rank)};
  if (peer > table.rank) return context_.acceptor.await(id, check_cancel);
  return dial(table, peer, {id}, {settings().failure_timeout}, check_cancel).connection.socket;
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
    LinkPtr link = connect(leader, purpose, check_cancel);
    if (purpose == LinkPurpose::notices) {
      failures_.add_neighbour(leader, std::move(link));
    } else {
      control_links.emplace(node, std::move(link));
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
    Descriptor socket = connect_locally(parent, check_cancel);
    handles = receive_handles(socket, layout_.ranks[parent], describe(parent), check_cancel);
    failures_.add_neighbour(parent,
                            std::make_unique<UnixLink>(std::move(socket), context_.reactor));
  }
  const int first = kLocalBranches * layout_.local_index + 1;
  for (int i = first; i < std::min(first + kLocalBranches, layout_.local_size()); ++i) {
    Descriptor socket = connect_locally(local[i], check_cancel);
    send_handles(socket, handles, describe(local[i]), check_cancel);
    failures_.add_neighbour(local[i],
                            std::make_unique<UnixLink>(std::move(socket), context_.reactor));
  }
  return handles;
}

}  // namespace hvd
