// Reductions in a process group that has several nodes.
//
// The array is cut into blocks. In each pipeline step a node collects its total of one block in its
// network staging buffer, and unpacks an earlier block that has come back. In between, the first
// few ranks of each node each take one chunk of the block through a Channel. A rank that is alone
// on its node needs no staging: it sends from its input and receives into its output.
#include <functional>

#include "runtime/collectives/node_reduction.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

// One TCP stream cannot fill a fast link, but a stream is not worth its latency for less than this.
constexpr size_t kMaxChannels = 4;
constexpr size_t kBytesPerChannel = size_t{256} << 10;

using Pattern = Channel::Pattern;

// A plan is the same on all ranks.
struct Plan {
  Pattern pattern;
  size_t leaves = 0;
  size_t delay = 0;  // The steps from a block's collection to its unpacking.
  size_t channels = 0;
  size_t blocks = 0;
  size_t slot_size = 0;  // The most elements that a block has.
  // Returns where a segment begins. Segments are numbered by block, channel and leaf.
  std::function<size_t(size_t segment)> cut;

  [[nodiscard]] size_t segments() const { return blocks * channels * leaves; }
  // A block's slot is free again two barriers after it was unpacked.
  [[nodiscard]] size_t slots() const { return delay + 2; }
  [[nodiscard]] Range block(size_t index) const {
    return {cut(index * channels * leaves), cut((index + 1) * channels * leaves)};
  }
};

void unpack(const Reducer& reducer, const SgList& data, Range block, const std::byte* results) {
  data.visit(block, [&](const Piece& piece) {
    if (piece.output == nullptr) return;
    const std::byte* from = results + piece.position * reducer.wire_bytes();
    if (reducer.keeps_width()) {
      copy_bytes(piece.output, from, piece.count * reducer.wire_bytes());
    } else {
      reducer.store(piece.output, from, piece.count);
    }
  });
}

Plan plan_for(const Peers& peers, Pattern pattern, size_t count, size_t wire_bytes) {
  const NodeTree tree(peers.layout.members.size());
  Plan plan{pattern, tree.leaves, Channel::pipeline_depth(tree, pattern)};
  plan.channels = std::min(kMaxChannels, divide_up(count * wire_bytes, kBytesPerChannel));
  for (const auto& node : peers.layout.members)
    plan.channels = std::min(plan.channels, node.size());
  // Rounding can give each of a block's segments one element more than its fraction.
  const size_t excess = plan.channels * plan.leaves;
  const size_t room =
      peers.local.region().network_staging().size() / plan.slots() / wire_bytes - excess;
  const size_t wanted = plan.channels * peers.tuning.network_chunk_bytes / wire_bytes;
  plan.blocks = divide_up(count, std::min(room, wanted));
  plan.slot_size = divide_up(count, plan.blocks) + excess;
  return plan;
}

// Empties this member's chunk of a block and sets its cuts. Returns where it lies in the array.
Range cut_chunk(const CollectiveCall& call, const Plan& plan, size_t block, size_t wire_bytes) {
  Channel::Chunk& chunk = call.channel->chunk(block);
  const size_t first = (block * plan.channels + call.peers.layout.local_index) * plan.leaves;
  const size_t begin = plan.cut(first);
  chunk.data.reset(wire_bytes);
  chunk.cuts.resize(plan.leaves + 1);
  for (size_t i = 0; i <= plan.leaves; ++i) chunk.cuts[i] = plan.cut(first + i) - begin;
  return {begin, begin + chunk.cuts.back()};
}

void stream(const CollectiveCall& call, const Plan& plan, const SgList& data) {
  Peers& peers = call.peers;
  Channel& channel = *call.channel;
  const Reducer& reducer = *call.reducer;
  const size_t wire = reducer.wire_bytes();
  const bool has_channel = static_cast<size_t>(peers.layout.local_index) < plan.channels;
  const bool from_input =
      peers.layout.local_size() == 1 && reducer.loads_verbatim() && reducer.combines_one_verbatim();
  const bool in_output = from_input && plan.pattern != Pattern::recursive_halving;
  const auto slot = [&](size_t block) {
    return peers.local.region().network_staging().data() +
           block % plan.slots() * plan.slot_size * wire;
  };
  const auto start_chunk = [&](size_t block) {
    const Range range = cut_chunk(call, plan, block, wire);
    SgList& chunk = channel.chunk(block).data;
    std::byte* staged = slot(block) + (range.begin - plan.block(block).begin) * wire;
    if (from_input) {
      data.visit(range, [&](const Piece& piece) {
        chunk.append(piece.input, in_output ? piece.output : staged + piece.position * wire,
                     piece.count);
      });
    } else {
      chunk.append(staged, staged, range.size());
    }
    channel.start(block);
  };

  NodeReduction local(call, data);
  if (has_channel) channel.open(reducer, plan.pattern, plan.blocks);
  for (size_t step = 0; step < plan.blocks + plan.delay; ++step) {
    if (has_channel) channel.begin_step(step);
    if (step < plan.blocks) {
      if (!from_input) local.collect(plan.block(step), slot(step));
      if (has_channel) start_chunk(step);
    }
    if (step < plan.delay || in_output) continue;
    if (step >= plan.blocks) peers.local.barrier();
    unpack(reducer, data, plan.block(step - plan.delay), slot(step - plan.delay));
  }
}

void allreduce_by(Pattern pattern, const CollectiveCall& call) {
  const size_t count = call.lists[0].total();
  Plan plan = plan_for(call.peers, pattern, count, call.reducer->wire_bytes());
  plan.cut = [count, segments = plan.segments()](size_t segment) {
    return part_of(count, segments, segment).begin;
  };
  stream(call, plan, call.lists[0]);
}

}  // namespace

void allreduce_recursive_doubling(const CollectiveCall& call, const CallShape& /*shape*/) {
  allreduce_by(Pattern::recursive_doubling, call);
}

void allreduce_rabenseifner(const CollectiveCall& call, const CallShape& /*shape*/) {
  allreduce_by(Pattern::rabenseifner, call);
}

// The array is put in an order in which each chunk has a fraction of every leaf's rows, in the
// segment that halving leaves on that leaf.
void reducescatter_recursive_halving(const CollectiveCall& call, const CallShape& /*shape*/) {
  const Layout& layout = call.peers.layout;
  const NodeTree tree(layout.members.size());
  const SgList empty(call.lists[0].element_bytes());
  std::vector<SgList> by_segment(tree.leaves, empty);
  size_t count = 0;
  for (size_t i = 0; i < call.lists.size(); ++i) {
    const SgList& rows = call.lists[i];
    by_segment[tree.segment_of(tree.leaf_of(layout.node_of[i]))].append(rows, {0, rows.total()});
    count += rows.total();
  }

  Plan plan = plan_for(call.peers, Pattern::recursive_halving, count, call.reducer->wire_bytes());
  const size_t chunks = plan.blocks * plan.channels;
  SgList data = empty;
  std::vector<size_t> cuts{0};
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    for (const SgList& rows : by_segment) {
      data.append(rows, part_of(rows.total(), chunks, chunk));
      cuts.push_back(data.total());
    }
  }
  plan.cut = [&cuts](size_t segment) { return cuts[segment]; };
  stream(call, plan, data);
}

}  // namespace hvd
