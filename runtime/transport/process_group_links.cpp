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
                 const Checkpoint& checkpoint) {
  while (!send_descriptors(socket, shared)) {
    if (errno == EPIPE || errno == ECONNRESET) {
      fail(ErrorKind::aborted, receiver, " left before it was given its host's shared memory");
    }
    // The limit on open files also holds for all that a user's processes have sent each other and
    // not yet received.
    if (errno != ETOOMANYREFS) fail_errno("cannot pass shared memory to ", receiver);
    checkpoint();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<Descriptor> receive_memory(const Descriptor& socket, size_t count, int sender_rank,
                                       const std::string& sender, const Checkpoint& checkpoint) {
  wait_for_socket(socket, POLLIN, checkpoint);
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
Descriptor Team::connect(int member, Purpose purpose, const Checkpoint& checkpoint) {
  const Duration timeout = settings().failure_timeout;
  const LinkId link{serial_, purpose, layout_.ranks[std::max(member, layout_.me)]};
  Descriptor socket = member < layout_.me ? dial(fabric_.directory, layout_.ranks[member], link,
                                                 timeout, checkpoint)
                                          : fabric_.switchboard.await(link, checkpoint);
  if (layout_.node_of[member] == layout_.my_node) return socket;
  tune_tcp(socket, timeout);
  if (purpose == Purpose::notices) {
    // Probes stop while data is unacknowledged. Data links cannot have this limit, because it also
    // ends a connection whose reader is merely slow.
    const auto milliseconds = static_cast<unsigned>(poll_timeout(Clock::now() + timeout));
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
  }
  return socket;
}

void Team::link_leaders(const Checkpoint& checkpoint) {
  const int node = layout_.my_node;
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
    Descriptor socket = connect(leader, purpose, checkpoint);
    if (purpose == Purpose::notices) {
      unheard_neighbours_.emplace_back(leader, std::move(socket));
    } else {
      agreement_links_[other] = std::move(socket);
    }
  }
}

// The sockets that carry the memory stay on as the local branches of the notice tree.
void Team::share_memory(const Checkpoint& checkpoint) {
  const std::vector<int>& local = layout_.local();
  Descriptor memory;
  if (layout_.i_lead()) {
    memory = Segment::create(layout_, settings());
    if (local.size() > 1) hatch_ = Hatch::create();
  } else {
    const int parent = local[(layout_.my_place - 1) / kLocalBranches];
    Descriptor socket = connect(parent, Purpose::notices, checkpoint);
    std::vector<Descriptor> received =
        receive_memory(socket, 4, layout_.ranks[parent], describe(parent), checkpoint);
    hatch_ = {std::move(received[2]), std::move(received[3])};
    memory = std::move(received[0]);
    leader_bell_ = Event(std::move(received[1]));
    unheard_neighbours_.emplace_back(parent, std::move(socket));
  }
  const std::array shared{memory.get(), leader_bell_.get(), hatch_.entrance.get(),
                          hatch_.exit.get()};
  const int first = kLocalBranches * layout_.my_place + 1;
  for (int place = first; place < std::min(first + kLocalBranches, layout_.local_size()); ++place) {
    Descriptor socket = connect(local[place], Purpose::notices, checkpoint);
    pass_memory(socket, shared, describe(local[place]), checkpoint);
    unheard_neighbours_.emplace_back(local[place], std::move(socket));
  }
  segment_ = std::make_unique<Segment>(memory, layout_, settings());
}

const Descriptor& Team::agreement_link(int node) const {
  return agreement_links_.at(node);
}

const Descriptor& Team::data_link(int member, Tenure tenure) {
  const bool lasts = tenure == Tenure::lasting;
  Descriptor& link = (lasts ? data_links_ : passing_links_)[member];
  if (link) return link;
  const Time since = Clock::now();
  try {
    link = connect(member, lasts ? Purpose::data : Purpose::passing_data,
                   [&] { wake_up_time(since); });
  } catch (const Error& error) {
    if (fatal_ || error.kind() != ErrorKind::aborted) throw;
    lost(member, error.what());
  }
  return link;
}

void Team::wait_for_sockets(std::vector<pollfd> sockets, Time since) {
  // The event is cleared before the endings are judged, so a later one always ends the poll.
  if (has_ending_.load()) ending_heard_.clear();
  const Time limit = wake_up_time(since);
  sockets.push_back({ending_heard_.get(), POLLIN, 0});
  ::poll(sockets.data(), sockets.size(), poll_timeout(limit));
}

}  // namespace hvd
