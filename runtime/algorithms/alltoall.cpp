// Local blocks go through the window, where each ordered pair of members has a tray in each half.
// Remote blocks go straight from rank to rank: in turn k a member sends to the one k after it.
#include "runtime/algorithms/alltoall.h"

#include "runtime/algorithms/pieces.h"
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
  const size_t tray_bytes = team.tray_bytes();
  size_t largest = 0;
  for (const int from : local) {
    for (const int to : local) largest = std::max(largest, from != to ? traffic(from, to) : 0);
  }
  std::byte* window = team.claim_window();
  for (size_t beat = 0; beat < divide_up(largest, tray_bytes); ++beat) {
    const auto tray = [&](size_t from, size_t to) {
      return window + ((beat % 2 * places + from) * places + to) * tray_bytes;
    };
    for (size_t to = 0; to < places; ++to) {
      const Share part = chunk_of(outgoing[local[to]], tray_bytes, beat);
      if (to != mine) copy_bytes(tray(mine, to), input + part.begin, part.size());
    }
    team.sync_local();
    for (size_t from = 0; from < places; ++from) {
      const Share part = chunk_of(incoming[local[from]], tray_bytes, beat);
      if (from != mine) copy_bytes(output + part.begin, tray(from, mine), part.size());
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
