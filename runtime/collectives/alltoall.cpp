// Local blocks go through trays in the window.
// Remote blocks go straight from rank to rank, to ever more distant members.
#include "runtime/collectives/alltoall.h"

#include <algorithm>

#include "runtime/collectives/allgather.h"
#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"
#include "runtime/transport/remote_peers.h"

namespace hvd {
namespace {

// Where each member's block lies in a buffer.
template <typename Size>
std::vector<Range> blocks_of(int members, const Size& size) {
  std::vector<Range> blocks;
  blocks.reserve(members);
  for (size_t end = 0; static_cast<int>(blocks.size()) < members; end = blocks.back().end) {
    blocks.push_back({end, end + size(static_cast<int>(blocks.size()))});
  }
  return blocks;
}

// A team that is too large for a link to every member goes in waves, and closes each wave's links.
ProcessGroup::Lifetime lifetime_in(const ProcessGroup& group) {
  return group.layout().ranks.size() > group.peer_table().max_links
             ? ProcessGroup::Lifetime::transient
             : ProcessGroup::Lifetime::persistent;
}

// All wait between waves: a rank that ran ahead would call members who have no room for it yet.
void end_wave(ProcessGroup& group) {
  if (lifetime_in(group) == ProcessGroup::Lifetime::persistent || group.layout().nodes() == 1)
    return;
  group.close_passing_links();
  std::byte token{};
  std::vector<ScatterGatherList> by_member(group.layout().size());
  std::vector<std::byte> tokens(group.layout().nodes());
  for (size_t node = 0; node < tokens.size(); ++node) {
    by_member[group.layout().members[node][0]].append(&token, &tokens[node], 1);
  }
  gather_to_all(group, by_member);
}

// Calls `swap` with every other member once as the receiver, and once as the sender.
template <typename Swap>
void for_each_pair(ProcessGroup& group, Swap swap) {
  const int size = group.layout().size();
  // Each distance takes two links. Half of the room is left for those that last.
  const int wave = std::max(static_cast<int>(group.peer_table().max_links / 4), 1);
  RemotePeers remote(group, lifetime_in(group));
  for (int distance = 1; distance <= size / 2; ++distance) {
    const int after = (group.layout().group_rank + distance) % size;
    const int before = (group.layout().group_rank - distance + size) % size;
    swap(remote, after, before);
    if (before != after) swap(remote, before, after);
    if (distance % wave == 0 || distance == size / 2) end_wave(group);
  }
}

// `outgoing` and `incoming` give a member's block within `input` and `output`.
template <typename Outgoing, typename Incoming>
void swap_within_node(ProcessGroup& group, size_t largest, const std::byte* input,
                      Outgoing outgoing, std::byte* output, Incoming incoming) {
  const std::vector<int>& local = group.layout().local();
  const auto mine = static_cast<size_t>(group.layout().local_index);
  const PairwiseBuffers buffers(group, largest);
  const size_t buffer_bytes = buffers.bytes();
  for (size_t step = 0; local.size() > 1 && step < divide_up(largest, buffer_bytes); ++step) {
    for (size_t to = 0; to < local.size(); ++to) {
      const Range part = chunk_of(outgoing(local[to]), buffer_bytes, step);
      if (to != mine) copy_bytes(buffers.at(mine, to, step), input + part.begin, part.size());
    }
    group.sync_local();
    for (size_t from = 0; from < local.size(); ++from) {
      const Range part = chunk_of(incoming(local[from]), buffer_bytes, step);
      if (from != mine) take_bytes(output + part.begin, buffers.at(from, mine, step), part.size());
    }
  }
}

// `bound` may be due to a block that a member keeps, or sends to another node. Where it could cost
// many empty beats, the members tell each other what they really have for the trays.
size_t largest_local_block(ProcessGroup& group, const std::vector<Range>& outgoing, size_t bound) {
  if (bound <= group.tuning().shm_chunk_bytes) return bound;
  const std::vector<int>& local = group.layout().local();
  size_t mine = 0;
  for (const int to : local) {
    if (to != group.layout().group_rank) mine = std::max(mine, outgoing[to].size());
  }
  std::vector<size_t> all(local.size(), mine);
  const auto range_of = [&](int group_rank) {
    const size_t local_index = std::ranges::lower_bound(local, group_rank) - local.begin();
    return Range{local_index * sizeof mine, (local_index + 1) * sizeof mine};
  };
  swap_within_node(
      group, sizeof mine, reinterpret_cast<const std::byte*>(&mine),
      [](int /*to*/) { return Range{0, sizeof mine}; }, reinterpret_cast<std::byte*>(all.data()),
      range_of);
  return std::ranges::max(all);
}

// What the conveyor has to move of a block to or from `member`.
size_t crossing(const Layout& layout, int group_rank, size_t bytes) {
  return layout.node_of[group_rank] != layout.node ? bytes : 0;
}

// Every member sends the same number of bytes to the one `distance` after it.
void shift(ProcessGroup& group, int distance, std::span<const std::byte> input, std::byte* output) {
  const Layout& layout = group.layout();
  const int to = (layout.group_rank + distance) % layout.size();
  const int from = (layout.group_rank - distance + layout.size()) % layout.size();
  const auto only = [&](int partner) {
    return
        [&, partner](int group_rank) { return Range{0, group_rank == partner ? input.size() : 0}; };
  };
  swap_within_node(group, input.size(), input.data(), only(to), output, only(from));
  if (layout.nodes() == 1) return;
  RemotePeers(group, lifetime_in(group))
      .swap(to, input.first(crossing(layout, to, input.size())), from,
            {output, crossing(layout, from, input.size())});
}

}  // namespace

void alltoall(ProcessGroup& group, const AlltoallSizes& sizes, const std::byte* input,
              std::byte* output) {
  const Layout& layout = group.layout();
  const int me = layout.group_rank;
  const auto outgoing = blocks_of(layout.size(), sizes.to);
  const auto incoming = blocks_of(layout.size(), sizes.from);
  copy_bytes(output + incoming[me].begin, input + outgoing[me].begin, outgoing[me].size());
  swap_within_node(
      group, largest_local_block(group, outgoing, sizes.largest), input,
      [&](int to) { return outgoing[to]; }, output, [&](int from) { return incoming[from]; });

  if (layout.nodes() == 1) return;
  for_each_pair(group, [&](RemotePeers& remote, int to, int from) {
    remote.swap(to, {input + outgoing[to].begin, crossing(layout, to, outgoing[to].size())}, from,
                {output + incoming[from].begin, crossing(layout, from, incoming[from].size())});
  });
}

// Bruck's algorithm. A number is filed under its distance from sender to receiver, and covers that
// distance one bit at a time.
std::vector<int64_t> alltoall_numbers(ProcessGroup& group, std::span<const int64_t> by_receiver) {
  const int size = group.layout().size();
  const int me = group.layout().group_rank;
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
    shift(group, bit, std::as_bytes(std::span(leaving)),
          std::as_writable_bytes(std::span(arriving)).data());
    for (int distance = bit, next = 0; distance < size; ++distance) {
      if ((distance & bit) != 0) by_distance[distance] = arriving[next++];
    }
  }
  end_wave(group);
  std::vector<int64_t> by_sender(size);
  for (int from = 0; from < size; ++from) by_sender[from] = by_distance[(me - from + size) % size];
  return by_sender;
}

}  // namespace hvd
