// Local blocks go through trays in the window.
// Remote blocks go straight from rank to rank, to ever more distant members.
#include "runtime/algorithms/alltoall.h"

#include "runtime/algorithms/gather.h"
#include "runtime/algorithms/trays.h"
#include "runtime/kernels/copy.h"
#include "runtime/transport/conveyor.h"

namespace hvd {
namespace {

// Where each member's block lies in a buffer.
template <typename Size>
std::vector<Share> blocks_of(int members, Size size) {
  std::vector<Share> blocks;
  blocks.reserve(members);
  for (size_t end = 0; static_cast<int>(blocks.size()) < members; end = blocks.back().end) {
    blocks.push_back({end, end + size(static_cast<int>(blocks.size()))});
  }
  return blocks;
}

void wait_for_all(Team& team) {
  std::byte token{};
  std::vector<Pieces> by_member(team.layout().size());
  std::vector<std::byte> tokens(team.layout().nodes());
  for (size_t node = 0; node < tokens.size(); ++node) {
    by_member[team.layout().members[node][0]].append(&token, &tokens[node], 1);
  }
  gather_to_all(team, by_member);
}

// Calls `swap` with every other member once as the receiver, and once as the sender.
//
// A team that is too large for a link to every member goes in waves, and closes each wave's links.
// All wait between waves: a rank that ran ahead would call members who have no room for it yet.
template <typename Swap>
void take_turns(Team& team, Swap swap) {
  const int size = team.layout().size();
  const size_t most_links = team.directory().most_links;
  const bool in_waves = team.layout().ranks.size() > most_links;
  // Each distance takes two links. Half of the room is left for those that last.
  const int wave = in_waves ? std::max(static_cast<int>(most_links / 4), 1) : size;
  Conveyor conveyor(team, in_waves ? Team::Tenure::passing : Team::Tenure::lasting);
  for (int distance = 1; distance <= size / 2; ++distance) {
    const int after = (team.layout().me + distance) % size;
    const int before = (team.layout().me - distance + size) % size;
    swap(conveyor, after, before);
    if (before != after) swap(conveyor, before, after);
    if (in_waves && (distance % wave == 0 || distance == size / 2)) {
      team.close_passing_links();
      wait_for_all(team);
    }
  }
}

}  // namespace

void alltoall(Team& team, const Traffic& traffic, const std::byte* input, std::byte* output) {
  const Layout& layout = team.layout();
  const int me = layout.me;
  const auto outgoing = blocks_of(layout.size(), [&](int to) { return traffic(me, to); });
  const auto incoming = blocks_of(layout.size(), [&](int from) { return traffic(from, me); });
  copy_bytes(output + incoming[me].begin, input + outgoing[me].begin, outgoing[me].size());

  const std::vector<int>& local = layout.local();
  const size_t places = local.size();
  const auto mine = static_cast<size_t>(layout.my_place);
  size_t largest = 0;
  for (const int from : local) {
    for (const int to : local) largest = std::max(largest, from != to ? traffic(from, to) : 0);
  }
  const Trays trays(team, largest);
  const size_t tray_bytes = trays.bytes();
  for (size_t beat = 0; beat < divide_up(largest, tray_bytes); ++beat) {
    for (size_t to = 0; to < places; ++to) {
      const Share part = chunk_of(outgoing[local[to]], tray_bytes, beat);
      if (to != mine) copy_bytes(trays.at(mine, to, beat), input + part.begin, part.size());
    }
    team.sync_local();
    for (size_t from = 0; from < places; ++from) {
      const Share part = chunk_of(incoming[local[from]], tray_bytes, beat);
      if (from != mine) take_bytes(output + part.begin, trays.at(from, mine, beat), part.size());
    }
  }

  if (layout.nodes() == 1) return;
  take_turns(team, [&](Conveyor& conveyor, int to, int from) {
    const auto crossing = [&](int member, Share block) {
      return layout.node_of[member] != layout.my_node ? block.size() : 0;
    };
    conveyor.swap(to, {input + outgoing[to].begin, crossing(to, outgoing[to])}, from,
                  {output + incoming[from].begin, crossing(from, incoming[from])});
  });
}

}  // namespace hvd
