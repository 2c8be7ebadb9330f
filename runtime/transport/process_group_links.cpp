// A team's connections.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <set>
#include <thread>

#include "runtime/transport/process_group.h"
#include "runtime/transport/tcp/dialer.h"

namespace hvd {
namespace {

using Purpose = LinkId::Purpose;

// In a node's part of the notice tree. Were all members to hang on the leader, a few process sets
// of a large host would use up its descriptors.
constexpr int kLocalBranches = 16;

void pass_memory(const Descriptor& socket, std::span<const int> shared, const std::string& receiver,
                 const CancelCheck& check_cancel) {
  while (!send_descriptors(socket, shared)) {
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

std::vector<Descriptor> receive_memory(const Descriptor& socket, size_t count, int sender_rank,
                                       const std::string& sender, const CancelCheck& check_cancel) {
  wait_for_socket(socket, POLLIN, check_cancel);
  auto received = receive_descriptors(socket, count);
  if (!received) {
    throw PeerUnreachable(sender_rank, cat(sender, " left before it shared its host's memory"));
  }
  if (received->size() != count) {
    fail(ErrorKind::system, "cannot receive shared memory: too many open files (see ulimit -n)");
  }
  return std::move(*received);
}

}  // namespace

// The later member dials. Dialling needs only the peer's reactor, so no order of calls deadlocks.
Descriptor ProcessGroup::connect(int group_rank, Purpose purpose, const CancelCheck& check_cancel) {
  const Duration timeout = settings().failure_timeout;
  const LinkId link{context_id_, purpose, layout_.ranks[std::max(group_rank, layout_.group_rank)]};
  Descriptor socket =
      group_rank < layout_.group_rank
          ? dial(transport_.peer_table, layout_.ranks[group_rank], link, timeout, check_cancel)
          : transport_.acceptor.await(link, check_cancel);
  if (layout_.node_of[group_rank] == layout_.node) return socket;
  tune_tcp(socket, timeout);
  if (purpose == Purpose::notices) {
    // Probes stop while data is unacknowledged. Data links cannot have this limit, because it also
    // ends a connection whose reader is merely slow.
    const auto milliseconds = static_cast<unsigned>(poll_timeout(Clock::now() + timeout));
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
  }
  return socket;
}

void ProcessGroup::link_leaders(const CancelCheck& check_cancel) {
  const int node = layout_.node;
  // Ascending, so that all dialling is done before any waiting.
  std::set<std::pair<int, Purpose>> wanted;
  if (node > 0) wanted.emplace((node - 1) / 2, Purpose::notices);
  for (const int child : {2 * node + 1, 2 * node + 2}) {
    if (child < layout_.nodes()) wanted.emplace(child, Purpose::notices);
  }
  for (int distance = 1; distance < layout_.nodes(); distance *= 2) {
    wanted.emplace(layout_.node_at(distance), Purpose::agreement);
    wanted.emplace(layout_.node_at(-distance), Purpose::agreement);
  }
  for (const auto& [other, purpose] : wanted) {
    const int leader = layout_.members[other][0];
    Descriptor socket = connect(leader, purpose, check_cancel);
    if (purpose == Purpose::notices) {
      unheard_neighbours_.emplace_back(leader, std::move(socket));
    } else {
      agreement_links_[other] = std::move(socket);
    }
  }
}

// The sockets that carry the memory stay on as the local branches of the notice tree.
void ProcessGroup::share_memory(const CancelCheck& check_cancel) {
  const std::vector<int>& local = layout_.local();
  Descriptor memory;
  if (layout_.is_leader()) {
    memory = SharedRegion::create(layout_, settings());
    if (local.size() > 1) descriptor_socket_ = DescriptorSocket::create();
  } else {
    const int parent = local[(layout_.local_index - 1) / kLocalBranches];
    Descriptor socket = connect(parent, Purpose::notices, check_cancel);
    std::vector<Descriptor> received =
        receive_memory(socket, 4, layout_.ranks[parent], describe(parent), check_cancel);
    descriptor_socket_ = {std::move(received[2]), std::move(received[3])};
    memory = std::move(received[0]);
    leader_bell_ = EventFd(std::move(received[1]));
    unheard_neighbours_.emplace_back(parent, std::move(socket));
  }
  const std::array shared{memory.get(), leader_bell_.get(), descriptor_socket_.entrance.get(),
                          descriptor_socket_.exit.get()};
  const int first = kLocalBranches * layout_.local_index + 1;
  for (int local_index = first;
       local_index < std::min(first + kLocalBranches, layout_.local_size()); ++local_index) {
    Descriptor socket = connect(local[local_index], Purpose::notices, check_cancel);
    pass_memory(socket, shared, describe(local[local_index]), check_cancel);
    unheard_neighbours_.emplace_back(local[local_index], std::move(socket));
  }
  region_ = std::make_unique<SharedRegion>(memory, layout_, settings());
}

const Descriptor& ProcessGroup::agreement_link(int node) const {
  return agreement_links_.at(node);
}

const Descriptor& ProcessGroup::data_link(int group_rank, Lifetime lifetime) {
  const bool lasts = lifetime == Lifetime::persistent;
  Descriptor& link = (lasts ? data_links_ : passing_links_)[group_rank];
  if (link) return link;
  const Time since = Clock::now();
  try {
    link = connect(group_rank, lasts ? Purpose::data : Purpose::transient_data,
                   [&] { wake_up_time(since); });
  } catch (const Error& error) {
    if (fatal_ || error.kind() != ErrorKind::aborted) throw;
    lost(group_rank, error.what());
  }
  return link;
}

void ProcessGroup::wait_for_sockets(std::vector<pollfd> sockets, Time since) {
  // The event is cleared before the endings are judged, so a later one always ends the poll.
  if (has_ending_.load()) ending_heard_.clear();
  const Time limit = wake_up_time(since);
  sockets.push_back({ending_heard_.get(), POLLIN, 0});
  ::poll(sockets.data(), sockets.size(), poll_timeout(limit));
}

}  // namespace hvd
