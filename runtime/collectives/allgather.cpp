// In each pipeline step every rank packs the same fraction of its bytes into a staging buffer in
// shared memory, node after node. The leaders complete the buffer by Bruck's algorithm, in
// ceil(log2(nodes)) hops, and then every rank unpacks it. Two buffers alternate, so the next step's
// packing overlaps this one's unpacking. A rank that is alone on its node stages in its own
// outputs.
#include <bit>

#include "runtime/collectives/algorithms.h"
#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

constexpr size_t kNetworkStagingBytes = size_t{4} << 20;
constexpr size_t kMinBroadcastSteps = 16;
constexpr size_t kMinStagingBytes = size_t{40} << 10;
// From this size on, a broadcast is scattered first, so that no hop carries all of it.
constexpr size_t kScatterBytes = size_t{256} << 10;

// A leader's exchanges with the others, on a staging buffer that has a block for each node.
struct LeaderExchange {
  void complete() {
    const int nodes = layout.nodes();
    for (int node = 0; nodes > 2 && staging.total() >= kScatterBytes && node < nodes; ++node) {
      if (starts[node + 1] - starts[node] == staging.total()) scatter_from(node);
    }
    for (int distance = 1; distance < nodes; distance *= 2) {
      const int count = std::min(distance, nodes - distance);
      const int from = layout.node_at(distance);
      hop({.node = layout.node_at(-distance), .first = layout.node, .count = count},
          {.node = from, .first = from, .count = count});
    }
  }

  // The blocks of `count` nodes from `first` on, cyclically, and the node at the other end.
  struct Transfer {
    int node = 0, first = 0, count = 0;
  };

  // Cuts the buffer into equal blocks instead, and gives each node its own along a binomial tree.
  void scatter_from(int root) {
    const int nodes = layout.nodes();
    for (int node = 0; node < nodes; ++node) {
      starts[node] = part_of(staging.total(), nodes, node).begin;
    }
    const int me = (layout.node - root + nodes) % nodes;
    for (auto distance = static_cast<int>(std::bit_floor(nodes - 1U)); distance > 0;
         distance /= 2) {
      if (me % (2 * distance) == distance) {
        hop({}, {layout.node_at(-distance), layout.node, std::min(distance, nodes - me)});
      } else if (me % (2 * distance) == 0 && me + distance < nodes) {
        const int to = layout.node_at(distance);
        hop({to, to, std::min(distance, nodes - me - distance)}, {});
      }
    }
  }

  template <typename Visit>
  void visit(const Transfer& transfer, Visit act) const {
    const int end = std::min(transfer.first + transfer.count, layout.nodes());
    const int leader = layout.members[transfer.node][0];
    for (const Range range : {Range{starts[transfer.first], starts[end]},
                              Range{0, starts[transfer.first + transfer.count - end]}}) {
      staging.visit(range, [&](const Piece& piece) { act(leader, piece); });
    }
  }

  void hop(const Transfer& out, const Transfer& in) {
    std::vector<int> leaders;
    for (const Transfer& transfer : {out, in}) {
      visit(transfer, [&](int peer, const Piece&) { leaders.push_back(peer); });
    }
    peers.remote.open(leaders);
    visit(out,
          [&](int to, const Piece& piece) { peers.remote.send(to, piece.output, piece.count); });
    visit(in, [&](int from, const Piece& piece) {
      peers.remote.receive(from, piece.output, piece.count);
    });
    peers.remote.finish_all();
  }

  Peers& peers;
  const Layout& layout;
  const SgList& staging;
  std::vector<size_t> starts;  // Each node's offset, then the total.
};

class StagedAllgather {
 public:
  StagedAllgather(Peers& peers, std::span<const SgList> by_member, size_t steps)
      : peers_(peers), by_member_(by_member), steps_(steps), offsets_(by_member.size()) {}

  void run(size_t step, std::byte* staging) {
    step_ = step;
    lay_out();
    const bool alone = layout_.local_size() == 1;
    by_member_[layout_.group_rank].visit(part(layout_.group_rank), [&](const Piece& piece) {
      std::byte* own = piece.output != piece.input ? piece.output : nullptr;
      if (!alone) {
        copy_bytes(staging + offsets_[layout_.group_rank] + piece.position, piece.input,
                   piece.count, own);
      } else if (own != nullptr) {
        copy_bytes(own, piece.input, piece.count);
      }
    });
    peers_.local.barrier();
    if (layout_.nodes() > 1) {
      if (layout_.is_leader()) exchange_between_leaders(alone ? nullptr : staging);
      peers_.local.barrier();
    }
    for (int i = 0; !alone && i < layout_.size(); ++i) {
      if (i == layout_.group_rank) continue;
      by_member_[i].visit(part(i), [&](const Piece& piece) {
        copy_bytes(piece.output, staging + offsets_[i] + piece.position, piece.count);
      });
    }
  }

 private:
  [[nodiscard]] Range part(int i) const {
    return slice_of({0, by_member_[i].total()}, steps_, step_, 1);
  }

  void lay_out() {
    size_t filled = 0;
    starts_.assign(1, 0);
    for (int node = 0; node < layout_.nodes(); ++node) {
      for (const int i : layout_.members[node]) {
        offsets_[i] = filled;
        filled += part(i).size();
      }
      starts_.push_back(filled);
    }
  }

  void exchange_between_leaders(std::byte* shared) {
    SgList staging;
    if (shared != nullptr) {
      staging.append(shared, shared, starts_.back());
    } else {
      for (const std::vector<int>& members : layout_.members) {
        for (const int i : members) staging.append(by_member_[i], part(i));
      }
    }
    LeaderExchange{peers_, layout_, staging, starts_}.complete();
  }

  Peers& peers_;
  const Layout& layout_ = peers_.layout;
  std::span<const SgList> by_member_;
  size_t steps_;
  size_t step_ = 0;
  std::vector<size_t> offsets_;  // In the staging buffer, by group rank.
  std::vector<size_t> starts_;   // The same by node, then the total.
};

}  // namespace

// Each byte has one reader, so pairwise buffers serve, whose cache lines cross between the cores
// half as often as the staging buffer's.
void allgather_two_ranks(const CollectiveCall& call, const CallShape& /*shape*/) {
  Peers& peers = call.peers;
  const std::span<const SgList> by_member = call.lists;
  const auto me = static_cast<size_t>(peers.layout.group_rank);
  const size_t other = 1 - me;
  const size_t largest = std::max(by_member[0].total(), by_member[1].total());
  const PairwiseBuffers buffers(peers, largest);
  for (size_t step = 0; step < divide_up(largest, buffers.bytes()); ++step) {
    by_member[me].visit_chunk(buffers.bytes(), step, [&](const Piece& piece) {
      copy_bytes(buffers.at(me, other, step) + piece.position, piece.input, piece.count,
                 piece.output != piece.input ? piece.output : nullptr);
    });
    peers.local.barrier();
    by_member[other].visit_chunk(buffers.bytes(), step, [&](const Piece& piece) {
      take_bytes(piece.output, buffers.at(other, me, step) + piece.position, piece.count);
    });
  }
}

void allgather_staged(const CollectiveCall& call, const CallShape& shape) {
  Peers& peers = call.peers;
  const size_t total = shape.bytes;
  const size_t contributors = shape.contributors;
  std::byte* buffers = peers.local.claim_staging();
  // Half a chunk each leaves room in the cache for the outputs, which are many times the input.
  size_t bytes = contributors * (peers.tuning.shm_chunk_bytes / 2 + kLineBytes);
  if (contributors == 1 && !peers.table.oversubscribed) {
    // Nobody unpacks during the first step, nor packs during the last, so those should be short.
    bytes = std::min(bytes, std::max(total / kMinBroadcastSteps, kMinStagingBytes));
  }
  if (peers.layout.nodes() > 1) {
    buffers = peers.local.region().network_staging().data();
    bytes = std::min(peers.local.region().network_staging().size() / 2,
                     kNetworkStagingBytes + 2 * contributors * kLineBytes);
  }
  bytes -= bytes % kLineBytes;
  // Rounding up gives each contributor at most one line more than its fraction.
  const size_t steps = divide_up(total, bytes - contributors * kLineBytes);
  StagedAllgather allgather(peers, call.lists, steps);
  for (size_t step = 0; step < steps; ++step) allgather.run(step, buffers + step % 2 * bytes);
}

}  // namespace hvd
