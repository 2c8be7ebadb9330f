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
std::vector<Share> blocks_of(int members, const Size& size) {
  std::vector<Share> blocks;
  blocks.reserve(members);
  for (size_t end = 0; static_cast<int>(blocks.size()) < members; end = blocks.back().end) {
    blocks.push_back({end, end + size(static_cast<int>(blocks.size()))});
  }
  return blocks;
}

// A team that is too large for a link to every member goes in waves, and closes each wave's links.
Team::Tenure tenure_in(const Team& team) {
  return team.layout().ranks.size() > team.directory().most_links ? Team::Tenure::passing
                                                                  : Team::Tenure::lasting;
}

// All wait between waves: a rank that ran ahead would call members who have no room for it yet.
void end_wave(Team& team) {
  if (tenure_in(team) == Team::Tenure::lasting || team.layout().nodes() == 1) return;
  team.close_passing_links();
  std::byte token{};
  std::vector<Pieces> by_member(team.layout().size());
  std::vector<std::byte> tokens(team.layout().nodes());
  for (size_t node = 0; node < tokens.size(); ++node) {
    by_member[team.layout().members[node][0]].append(&token, &tokens[node], 1);
  }
  gather_to_all(team, by_member);
}

// Calls `swap` with every other member once as the receiver, and once as the sender.
template <typename Swap>
void take_turns(Team& team, Swap swap) {
  const int size = team.layout().size();
  // Each distance takes two links. Half of the room is left for those that last.
  const int wave = std::max(static_cast<int>(team.directory().most_links / 4), 1);
  Conveyor conveyor(team, tenure_in(team));
  for (int distance = 1; distance <= size / 2; ++distance) {
    const int after = (team.layout().me + distance) % size;
    const int before = (team.layout().me - distance + size) % size;
    swap(conveyor, after, before);
    if (before != after) swap(conveyor, before, after);
    if (distance % wave == 0 || distance == size / 2) end_wave(team);
  }
}

// `outgoing` and `incoming` give a member's block within `input` and `output`.
template <typename Outgoing, typename Incoming>
void swap_within_node(Team& team, size_t largest, const std::byte* input, Outgoing outgoing,
                      std::byte* output, Incoming incoming) {
  const std::vector<int>& local = team.layout().local();
  const auto mine = static_cast<size_t>(team.layout().my_place);
  const Trays trays(team, largest);
  const size_t tray_bytes = trays.bytes();
  for (size_t beat = 0; local.size() > 1 && beat < divide_up(largest, tray_bytes); ++beat) {
    for (size_t to = 0; to < local.size(); ++to) {
      const Share part = chunk_of(outgoing(local[to]), tray_bytes, beat);
      if (to != mine) copy_bytes(trays.at(mine, to, beat), input + part.begin, part.size());
    }
    team.sync_local();
    for (size_t from = 0; from < local.size(); ++from) {
      const Share part = chunk_of(incoming(local[from]), tray_bytes, beat);
      if (from != mine) take_bytes(output + part.begin, trays.at(from, mine, beat), part.size());
    }
  }
}

// `bound` may be due to a block that a member keeps, or sends to another node. Where it could cost
// many empty beats, the members tell each other what they really have for the trays.
size_t largest_for_trays(Team& team, const std::vector<Share>& outgoing, size_t bound) {
  if (bound <= team.tuning().chunk_bytes) return bound;
  const std::vector<int>& local = team.layout().local();
  size_t mine = 0;
  for (const int to : local) {
    if (to != team.layout().me) mine = std::max(mine, outgoing[to].size());
  }
  std::vector<size_t> all(local.size(), mine);
  const auto place_of = [&](int member) {
    const size_t place = std::ranges::lower_bound(local, member) - local.begin();
    return Share{place * sizeof mine, (place + 1) * sizeof mine};
  };
  swap_within_node(
      team, sizeof mine, reinterpret_cast<const std::byte*>(&mine),
      [](int /*to*/) { return Share{0, sizeof mine}; }, reinterpret_cast<std::byte*>(all.data()),
      place_of);
  return std::ranges::max(all);
}

// What the conveyor has to move of a block to or from `member`.
size_t crossing(const Layout& layout, int member, size_t bytes) {
  return layout.node_of[member] != layout.my_node ? bytes : 0;
}

// Every member sends the same number of bytes to the one `distance` after it.
void shift(Team& team, int distance, std::span<const std::byte> input, std::byte* output) {
  const Layout& layout = team.layout();
  const int to = (layout.me + distance) % layout.size();
  const int from = (layout.me - distance + layout.size()) % layout.size();
  const auto only = [&](int partner) {
    return [&, partner](int member) { return Share{0, member == partner ? input.size() : 0}; };
  };
  swap_within_node(team, input.size(), input.data(), only(to), output, only(from));
  if (layout.nodes() == 1) return;
  Conveyor(team, tenure_in(team))
      .swap(to, input.first(crossing(layout, to, input.size())), from,
            {output, crossing(layout, from, input.size())});
}

}  // namespace

void alltoall(Team& team, const Traffic& traffic, const std::byte* input, std::byte* output) {
  const Layout& layout = team.layout();
  const int me = layout.me;
  const auto outgoing = blocks_of(layout.size(), traffic.to);
  const auto incoming = blocks_of(layout.size(), traffic.from);
  copy_bytes(output + incoming[me].begin, input + outgoing[me].begin, outgoing[me].size());
  swap_within_node(
      team, largest_for_trays(team, outgoing, traffic.largest), input,
      [&](int to) { return outgoing[to]; }, output, [&](int from) { return incoming[from]; });

  if (layout.nodes() == 1) return;
  take_turns(team, [&](Conveyor& conveyor, int to, int from) {
    conveyor.swap(to, {input + outgoing[to].begin, crossing(layout, to, outgoing[to].size())}, from,
                  {output + incoming[from].begin, crossing(layout, from, incoming[from].size())});
  });
}

// Bruck's algorithm. A number is filed under its distance from sender to receiver, and covers that
// distance one bit at a time.
std::vector<int64_t> alltoall_numbers(Team& team, std::span<const int64_t> by_receiver) {
  const int size = team.layout().size();
  const int me = team.layout().me;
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
    shift(team, bit, std::as_bytes(std::span(leaving)),
          std::as_writable_bytes(std::span(arriving)).data());
    for (int distance = bit, next = 0; distance < size; ++distance) {
      if ((distance & bit) != 0) by_distance[distance] = arriving[next++];
    }
  }
  end_wave(team);
  std::vector<int64_t> by_sender(size);
  for (int from = 0; from < size; ++from) by_sender[from] = by_distance[(me - from + size) % size];
  return by_sender;
}

}  // namespace hvd
