// In each beat every member packs the same fraction of its bytes into a stage in shared memory,
// node after node. The leaders complete that stage in ceil(log2(nodes)) hops, as on the board, and
// then everyone unpacks it. Two stages alternate, so the next beat's packing overlaps this one's
// unpacking. For a member that is alone on its node, the stage is its own outputs.
// Two members of one node that both contribute use trays instead.
#include "runtime/collectives/allgather.h"

#include <array>
#include <bit>

#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"
#include "runtime/transport/remote_peers.h"

namespace hvd {
namespace {

constexpr size_t kNetworkStageBytes = size_t{4} << 20;
constexpr size_t kLeastBroadcastBeats = 16;
constexpr size_t kLeastStageBytes = size_t{40} << 10;
// From here on, a lone contributor does not send everything in every hop.
constexpr size_t kSpreadBytes = size_t{256} << 10;

using Piece = Pieces::Piece;

// A leader's exchanges with the others, on a stage that has a block for each node.
class Relay {
 public:
  Relay(Team& team, const Pieces& stage, std::vector<size_t> starts)
      : layout_(team.layout()), conveyor_(team), stage_(stage), starts_(std::move(starts)) {}

  void complete() {
    const int nodes = layout_.nodes();
    for (int node = 0; nodes > 2 && stage_.total() >= kSpreadBytes && node < nodes; ++node) {
      if (starts_[node + 1] - starts_[node] == stage_.total()) spread_from(node);
    }
    for (int distance = 1; distance < nodes; distance *= 2) {
      const int count = std::min(distance, nodes - distance);
      hop({layout_.node_at(-distance), layout_.my_node, count},
          {layout_.node_at(distance), layout_.node_at(distance), count});
    }
  }

 private:
  // The blocks of `count` nodes from `first` on, cyclically, and the node at the other end.
  struct Shipment {
    int node = 0, first = 0, count = 0;
  };

  // Cuts the stage into equal blocks instead, and gives each node its own along a binomial tree.
  void spread_from(int root) {
    const int nodes = layout_.nodes();
    for (int node = 0; node < nodes; ++node) {
      starts_[node] = share_of(stage_.total(), nodes, node).begin;
    }
    const int me = (layout_.my_node - root + nodes) % nodes;
    for (auto distance = static_cast<int>(std::bit_floor(nodes - 1U)); distance > 0;
         distance /= 2) {
      if (me % (2 * distance) == distance) {
        hop({}, {layout_.node_at(-distance), layout_.my_node, std::min(distance, nodes - me)});
      } else if (me % (2 * distance) == 0 && me + distance < nodes) {
        const int to = layout_.node_at(distance);
        hop({to, to, std::min(distance, nodes - me - distance)}, {});
      }
    }
  }

  template <typename Visit>
  void visit(const Shipment& shipment, Visit act) const {
    const int end = std::min(shipment.first + shipment.count, layout_.nodes());
    const int leader = layout_.members[shipment.node][0];
    for (const Share range : {Share{starts_[shipment.first], starts_[end]},
                              Share{0, starts_[shipment.first + shipment.count - end]}}) {
      stage_.visit(range, [&](const Piece& piece) { act(leader, piece); });
    }
  }

  void hop(const Shipment& out, const Shipment& in) {
    std::vector<int> peers;
    for (const Shipment& shipment : {out, in}) {
      visit(shipment, [&](int peer, const Piece&) { peers.push_back(peer); });
    }
    conveyor_.open(peers);
    visit(out, [&](int to, const Piece& piece) { conveyor_.send(to, piece.output, piece.count); });
    visit(in, [&](int from, const Piece& piece) {
      conveyor_.receive(from, piece.output, piece.count);
    });
    conveyor_.finish();
  }

  const Layout& layout_;
  Conveyor conveyor_;
  const Pieces& stage_;
  std::vector<size_t> starts_;  // Each node's offset, then the total.
};

class Gathering {
 public:
  Gathering(Team& team, std::span<const Pieces> by_member, size_t beats)
      : team_(team),
        layout_(team.layout()),
        by_member_(by_member),
        beats_(beats),
        offsets_(by_member.size()),
        starts_(layout_.members.size() + 1) {}

  void run(size_t beat, std::byte* stage) {
    beat_ = beat;
    lay_out();
    const bool alone = layout_.local_size() == 1;
    by_member_[layout_.me].visit(part(layout_.me), [&](const Piece& piece) {
      std::byte* own = piece.output != piece.input ? piece.output : nullptr;
      if (!alone) {
        copy_bytes(stage + offsets_[layout_.me] + piece.position, piece.input, piece.count, own);
      } else if (own != nullptr) {
        copy_bytes(own, piece.input, piece.count);
      }
    });
    team_.sync_local();
    if (layout_.nodes() > 1) {
      if (layout_.i_lead()) relay(alone ? nullptr : stage);
      team_.sync_local();
    }
    for (int member = 0; !alone && member < layout_.size(); ++member) {
      if (member == layout_.me) continue;
      by_member_[member].visit(part(member), [&](const Piece& piece) {
        copy_bytes(piece.output, stage + offsets_[member] + piece.position, piece.count);
      });
    }
  }

 private:
  [[nodiscard]] Share part(int member) const {
    return slice_of({0, by_member_[member].total()}, beats_, beat_, 1);
  }

  void lay_out() {
    size_t filled = 0;
    for (int node = 0; node < layout_.nodes(); ++node) {
      for (const int member : layout_.members[node]) {
        offsets_[member] = filled;
        filled += part(member).size();
      }
      starts_[node + 1] = filled;
    }
  }

  void relay(std::byte* shared) {
    Pieces stage;
    if (shared != nullptr) {
      stage.append(shared, shared, starts_.back());
    } else {
      for (const std::vector<int>& members : layout_.members) {
        for (const int member : members) stage.append(by_member_[member], part(member));
      }
    }
    Relay(team_, stage, starts_).complete();
  }

  Team& team_;
  const Layout& layout_;
  std::span<const Pieces> by_member_;
  size_t beats_;
  size_t beat_ = 0;
  std::vector<size_t> offsets_;  // In the stage, by member.
  std::vector<size_t> starts_;   // The same by node, then the total.
};

// With one reader for each byte, trays serve, whose lines cross between the cores half as often.
void gather_as_pair(Team& team, std::span<const Pieces> by_member) {
  const auto me = static_cast<size_t>(team.layout().me);
  const size_t other = 1 - me;
  const size_t largest = std::max(by_member[0].total(), by_member[1].total());
  const Trays trays(team, largest);
  for (size_t beat = 0; beat < divide_up(largest, trays.bytes()); ++beat) {
    by_member[me].visit_chunk(trays.bytes(), beat, [&](const Piece& piece) {
      copy_bytes(trays.at(me, other, beat) + piece.position, piece.input, piece.count,
                 piece.output != piece.input ? piece.output : nullptr);
    });
    team.sync_local();
    by_member[other].visit_chunk(trays.bytes(), beat, [&](const Piece& piece) {
      take_bytes(piece.output, trays.at(other, me, beat) + piece.position, piece.count);
    });
  }
}

}  // namespace

void gather_to_all(Team& team, std::span<const Pieces> by_member) {
  size_t total = 0;
  size_t contributors = 0;
  for (const Pieces& bytes : by_member) {
    total += bytes.total();
    contributors += bytes.total() > 0 ? 1 : 0;
  }
  if (total == 0) return;
  if (by_member.size() == 2 && contributors == 2 && team.layout().nodes() == 1) {
    return gather_as_pair(team, by_member);
  }
  std::byte* stages = team.claim_window();
  // Half a chunk each leaves room in the cache for the outputs, which are many times the input.
  size_t stage_bytes = contributors * (team.tuning().chunk_bytes / 2 + kLineBytes);
  if (contributors == 1 && !team.directory().crowded) {
    // Nobody unpacks during the first beat, nor packs during the last, so those should be short.
    stage_bytes = std::min(stage_bytes, std::max(total / kLeastBroadcastBeats, kLeastStageBytes));
  }
  if (team.layout().nodes() > 1) {
    stages = team.segment().ring().data();
    stage_bytes = std::min(team.segment().ring().size() / 2,
                           kNetworkStageBytes + 2 * contributors * kLineBytes);
  }
  stage_bytes -= stage_bytes % kLineBytes;
  // Rounding up gives each contributor at most one line more than its fraction.
  const size_t beats = divide_up(total, stage_bytes - contributors * kLineBytes);
  Gathering gathering(team, by_member, beats);
  for (size_t beat = 0; beat < beats; ++beat) gathering.run(beat, stages + beat % 2 * stage_bytes);
}

}  // namespace hvd
