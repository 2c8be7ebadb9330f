// In each beat every member packs the same fraction of its bytes into one half of the window, node
// after node. The leaders complete that half in ceil(log2(nodes)) hops, as on the board, and then
// everyone unpacks it. With one contributor the hops form a binomial tree. The halves alternate, so
// the next beat's packing overlaps this one's unpacking.
#include "runtime/algorithms/gather.h"

#include <array>
#include <cstring>

namespace hvd {
namespace {

using Piece = Pieces::Piece;

// The bytes of `count` nodes from `first` on, cyclically. `starts` has each node's offset, then the
// total.
std::array<iovec, 2> blocks(std::byte* half, const std::vector<size_t>& starts, int first,
                            int count) {
  const int nodes = static_cast<int>(starts.size()) - 1;
  const int end = std::min(first + count, nodes);
  return {iovec{half + starts[first], starts[end] - starts[first]},
          iovec{half, starts[first + count - end]}};
}

void complete_across_nodes(Team& team, std::byte* half, const std::vector<size_t>& starts) {
  const Layout& layout = team.layout();
  for (int distance = 1; distance < layout.nodes(); distance *= 2) {
    const int count = std::min(distance, layout.nodes() - distance);
    const int from = layout.node_at(distance);
    auto outgoing = blocks(half, starts, layout.my_node, count);
    auto incoming = blocks(half, starts, from, count);
    team.transfer(layout.members[layout.node_at(-distance)][0], outgoing, layout.members[from][0],
                  incoming);
  }
}

}  // namespace

void gather_to_all(Team& team, std::span<const Pieces> by_member) {
  const Layout& layout = team.layout();
  size_t total = 0;
  size_t contributors = 0;
  for (const Pieces& bytes : by_member) {
    total += bytes.total();
    contributors += bytes.total() > 0 ? 1 : 0;
  }
  if (total == 0) return;
  const size_t half_bytes = layout.nodes() > 1 ? team.settings().network_chunk_bytes
                                               : contributors * team.settings().local_chunk_bytes;
  // Rounding up gives each contributor at most one byte more than its fraction.
  const size_t beats = divide_up(total, half_bytes - contributors);
  const auto part = [&](int member, size_t beat) {
    const size_t size = by_member[member].total();
    return chunk_of({0, size}, divide_up(size, beats), beat);
  };

  std::byte* window = team.claim_window();
  std::vector<size_t> offsets(by_member.size());
  std::vector<size_t> starts(layout.members.size() + 1);
  for (size_t beat = 0; beat < beats; ++beat) {
    std::byte* half = window + (beat % 2) * half_bytes;
    size_t filled = 0;
    for (int node = 0; node < layout.nodes(); ++node) {
      for (const int member : layout.members[node]) {
        offsets[member] = filled;
        filled += part(member, beat).size();
      }
      starts[node + 1] = filled;
    }

    by_member[layout.me].visit(part(layout.me, beat), [&](const Piece& piece) {
      if (layout.size() > 1) {
        std::memcpy(half + offsets[layout.me] + piece.position, piece.input, piece.count);
      }
      if (piece.output != piece.input) std::memcpy(piece.output, piece.input, piece.count);
    });
    team.sync_local();
    if (layout.nodes() > 1) {
      if (layout.i_lead()) complete_across_nodes(team, half, starts);
      team.sync_local();
    }
    for (int member = 0; member < layout.size(); ++member) {
      if (member == layout.me) continue;
      by_member[member].visit(part(member, beat), [&](const Piece& piece) {
        std::memcpy(piece.output, half + offsets[member] + piece.position, piece.count);
      });
    }
  }
}

}  // namespace hvd
