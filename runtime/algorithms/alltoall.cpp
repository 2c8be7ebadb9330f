// Local blocks go through the window, where each ordered pair of members has a tray in each half.
// Remote blocks go straight from rank to rank: in turn k a member sends to the one k after it.
#include "runtime/algorithms/alltoall.h"

#include <cstring>

#include "runtime/algorithms/pieces.h"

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

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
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
  const size_t tray_bytes = team.settings().local_chunk_bytes / places;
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

  const auto remote_part = [&](const std::byte* buffer, const Share& block, int member) {
    const bool remote = layout.node_of[member] != layout.my_node;
    return iovec{const_cast<std::byte*>(buffer) + block.begin, remote ? block.size() : 0};
  };
  for (int turn = 1; layout.nodes() > 1 && turn < layout.size(); ++turn) {
    const int to = (me + turn) % layout.size();
    const int from = (me - turn + layout.size()) % layout.size();
    iovec out = remote_part(input, outgoing[to], to);
    iovec in = remote_part(output, incoming[from], from);
    team.transfer(to, {&out, 1}, from, {&in, 1});
  }
}

}  // namespace hvd
