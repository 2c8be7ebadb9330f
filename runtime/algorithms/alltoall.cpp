// Local blocks go through trays in the window.
// Remote blocks go straight from rank to rank: in turn k a member sends to the one k after it.
#include "runtime/algorithms/alltoall.h"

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

  Conveyor conveyor(team);
  for (int turn = 1; layout.nodes() > 1 && turn < layout.size(); ++turn) {
    const int to = (me + turn) % layout.size();
    const int from = (me - turn + layout.size()) % layout.size();
    const auto crossing = [&](int member, Share block) {
      return layout.node_of[member] != layout.my_node ? block.size() : 0;
    };
    conveyor.swap(to, {input + outgoing[to].begin, crossing(to, outgoing[to])}, from,
                  {output + incoming[from].begin, crossing(from, incoming[from])});
  }
}

}  // namespace hvd
