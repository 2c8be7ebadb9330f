// Blocks for local ranks go through pairwise buffers. The others go straight from rank to rank, to
// ever more distant ones.

#include "runtime/collectives/algorithms.h"
#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

using Lifetime = RemotePeers::Lifetime;

// A group that is too large for a link to every member goes in waves, and closes each wave's links.
Lifetime lifetime_in(const Peers& peers) {
  return peers.layout.ranks.size() > peers.table.max_links ? Lifetime::transient
                                                           : Lifetime::persistent;
}

// All ranks wait between waves, or one that ran ahead would dial peers that have no room for it.
void end_wave(Peers& peers) {
  if (lifetime_in(peers) == Lifetime::persistent || peers.layout.nodes() == 1) return;
  peers.remote.close_transient_links();
  std::byte token{};
  std::vector<SgList> by_member(peers.layout.size());
  std::vector<std::byte> tokens(peers.layout.nodes());
  for (size_t node = 0; node < tokens.size(); ++node) {
    by_member[peers.layout.members[node][0]].append(&token, &tokens[node], 1);
  }
  run_collective(OpKind::allgather, {peers, by_member});
}

// Calls `swap` with every other member once as the receiver, and once as the sender.
template <typename Swap>
void for_each_pair(Peers& peers, Swap swap) {
  const int size = peers.layout.size();
  // Each distance takes two links. Half of the room is left for the persistent ones.
  const int wave = std::max(static_cast<int>(peers.table.max_links / 4), 1);
  for (int distance = 1; distance <= size / 2; ++distance) {
    const int after = (peers.layout.group_rank + distance) % size;
    const int before = (peers.layout.group_rank - distance + size) % size;
    swap(after, before);
    if (before != after) swap(before, after);
    if (distance % wave == 0 || distance == size / 2) end_wave(peers);
  }
}

// `outgoing` and `incoming` give a member's block within `input` and `output`.
template <typename Outgoing, typename Incoming>
void swap_within_node(Peers& peers, size_t largest, const std::byte* input, Outgoing outgoing,
                      std::byte* output, Incoming incoming) {
  const std::vector<int>& local = peers.layout.local();
  const auto mine = static_cast<size_t>(peers.layout.local_index);
  const PairwiseBuffers buffers(peers, largest);
  const size_t buffer_bytes = buffers.bytes();
  for (size_t step = 0; local.size() > 1 && step < divide_up(largest, buffer_bytes); ++step) {
    for (size_t to = 0; to < local.size(); ++to) {
      const Range part = chunk_of(outgoing(local[to]), buffer_bytes, step);
      if (to != mine) copy_bytes(buffers.at(mine, to, step), input + part.begin, part.size());
    }
    peers.local.barrier();
    for (size_t from = 0; from < local.size(); ++from) {
      const Range part = chunk_of(incoming(local[from]), buffer_bytes, step);
      if (from != mine) take_bytes(output + part.begin, buffers.at(from, mine, step), part.size());
    }
  }
}

// `bound` may be due to a block that a member keeps, or sends to another node. Where it could cost
// many empty steps, the members tell each other what they really have for the pairwise buffers.
size_t largest_local_block(Peers& peers, const std::vector<Range>& outgoing, size_t bound) {
  if (bound <= peers.tuning.shm_chunk_bytes) return bound;
  const std::vector<int>& local = peers.layout.local();
  size_t mine = 0;
  for (const int to : local) {
    if (to != peers.layout.group_rank) mine = std::max(mine, outgoing[to].size());
  }
  std::vector<size_t> all(local.size(), mine);
  const auto range_of = [&](int from) {
    const size_t i = peers.layout.local_index_of(from);
    return Range{i * sizeof mine, (i + 1) * sizeof mine};
  };
  swap_within_node(
      peers, sizeof mine, reinterpret_cast<const std::byte*>(&mine),
      [](int /*to*/) { return Range{0, sizeof mine}; }, reinterpret_cast<std::byte*>(all.data()),
      range_of);
  return std::ranges::max(all);
}

// Sends and receives those of the two blocks whose peers are on other nodes.
void swap_between_nodes(Peers& peers, int to, std::span<const std::byte> outgoing, int from,
                        std::span<std::byte> incoming) {
  if (peers.layout.node_of[to] == peers.layout.node) outgoing = {};
  if (peers.layout.node_of[from] == peers.layout.node) incoming = {};
  peers.remote.send_receive(to, outgoing, from, incoming, lifetime_in(peers));
}

// Every member sends the same number of bytes to the one `distance` after it.
void shift(Peers& peers, int distance, std::span<const std::byte> input, std::byte* output) {
  const Layout& layout = peers.layout;
  const int to = (layout.group_rank + distance) % layout.size();
  const int from = (layout.group_rank - distance + layout.size()) % layout.size();
  const auto only = [&](int partner) {
    return [&, partner](int peer) { return Range{0, peer == partner ? input.size() : 0}; };
  };
  swap_within_node(peers, input.size(), input.data(), only(to), output, only(from));
  if (layout.nodes() > 1) swap_between_nodes(peers, to, input, from, {output, input.size()});
}

}  // namespace

void alltoall(Peers& peers, const AlltoallSizes& sizes, const std::byte* input, std::byte* output) {
  const Layout& layout = peers.layout;
  const int me = layout.group_rank;
  const auto outgoing = end_to_end(layout.size(), sizes.to);
  const auto incoming = end_to_end(layout.size(), sizes.from);
  copy_bytes(output + incoming[me].begin, input + outgoing[me].begin, outgoing[me].size());
  swap_within_node(
      peers, largest_local_block(peers, outgoing, sizes.largest), input,
      [&](int to) { return outgoing[to]; }, output, [&](int from) { return incoming[from]; });

  if (layout.nodes() == 1) return;
  for_each_pair(peers, [&](int to, int from) {
    swap_between_nodes(peers, to, {input + outgoing[to].begin, outgoing[to].size()}, from,
                       {output + incoming[from].begin, incoming[from].size()});
  });
}

// Bruck's algorithm. A number is filed under its distance from sender to receiver, and covers that
// distance one bit at a time.
std::vector<int64_t> alltoall_numbers(Peers& peers, std::span<const int64_t> by_receiver) {
  const int size = peers.layout.size();
  const int me = peers.layout.group_rank;
  std::vector<int64_t> by_distance(size);
  std::ranges::rotate_copy(by_receiver, by_receiver.begin() + me, by_distance.begin());
  std::vector<int64_t> leaving;
  std::vector<int64_t> arriving;
  for (int bit = 1; bit < size; bit *= 2) {
    leaving.clear();
    for (int distance = bit; distance < size; ++distance) {
      if ((distance & bit) != 0) leaving.push_back(by_distance[distance]);
    }
    arriving.resize(leaving.size());
    shift(peers, bit, std::as_bytes(std::span(leaving)),
          std::as_writable_bytes(std::span(arriving)).data());
    for (int distance = bit, next = 0; distance < size; ++distance) {
      if ((distance & bit) != 0) by_distance[distance] = arriving[next++];
    }
  }
  end_wave(peers);
  std::vector<int64_t> by_sender(size);
  for (int from = 0; from < size; ++from) by_sender[from] = by_distance[(me - from + size) % size];
  return by_sender;
}

}  // namespace hvd
