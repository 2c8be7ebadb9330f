#include "runtime/collectives/network_reduction.h"

#include "runtime/collectives/node_reduction.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

// One TCP stream cannot fill a fast link, but a stream is not worth its latency for less than this.
constexpr size_t kMaxChannels = 4;
constexpr size_t kBytesPerChannel = size_t{256} << 10;
// Up to here the extra exchanges of halving cost more than the work that they save.
constexpr size_t kExchangeAllBytes = size_t{64} << 10;

using Piece = ScatterGatherList::Piece;
using Pattern = Channel::Pattern;

void unpack(const Reducer& reducer, const ScatterGatherList& data, Range block,
            const std::byte* results) {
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

}  // namespace

NetworkReduction::Plan NetworkReduction::plan_for(Pattern pattern, size_t count,
                                                  size_t wire_bytes) const {
  const NodeTree tree(group_.layout().members.size());
  Plan plan{pattern, tree.leaves, Channel::pipeline_depth(tree, pattern)};
  plan.channels = std::min(kMaxChannels, divide_up(count * wire_bytes, kBytesPerChannel));
  for (const auto& node : group_.layout().members)
    plan.channels = std::min(plan.channels, node.size());
  // Rounding can give each of a block's segments one element more than its fraction.
  const size_t excess = plan.channels * plan.leaves;
  const size_t room = group_.region().network_staging().size() / plan.slots() / wire_bytes - excess;
  const size_t wanted = plan.channels * group_.tuning().network_chunk_bytes / wire_bytes;
  plan.blocks = divide_up(count, std::min(room, wanted));
  plan.slot_size = divide_up(count, plan.blocks) + excess;
  return plan;
}

void NetworkReduction::run(const Reducer& reducer, const ScatterGatherList& data,
                           std::span<const ScatterGatherList> by_local_index) {
  const size_t count = data.total();
  const bool small = count * reducer.wire_bytes() <= kExchangeAllBytes;
  Plan plan = plan_for(small ? Pattern::recursive_doubling : Pattern::rabenseifner, count,
                       reducer.wire_bytes());
  plan.cut = [count, segments = plan.segments()](size_t segment) {
    return part_of(count, segments, segment).begin;
  };
  stream(reducer, plan, data, by_local_index);
}

// The array is put in an order in which each parcel has a fraction of every seat's rows, in the
// segment that halving leaves on that seat.
void NetworkReduction::scatter(const Reducer& reducer,
                               std::span<const ScatterGatherList> by_member) {
  const Layout& layout = group_.layout();
  const NodeTree tree(layout.members.size());
  const ScatterGatherList empty(by_member[0].element_bytes());
  std::vector<ScatterGatherList> by_segment(tree.leaves, empty);
  size_t count = 0;
  for (size_t group_rank = 0; group_rank < by_member.size(); ++group_rank) {
    const ScatterGatherList& rows = by_member[group_rank];
    by_segment[tree.segment_of(tree.leaf_of(layout.node_of[group_rank]))].append(rows,
                                                                                 {0, rows.total()});
    count += rows.total();
  }

  Plan plan = plan_for(Pattern::recursive_halving, count, reducer.wire_bytes());
  const size_t chunks = plan.blocks * plan.channels;
  ScatterGatherList data = empty;
  std::vector<size_t> cuts{0};
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    for (const ScatterGatherList& rows : by_segment) {
      data.append(rows, part_of(rows.total(), chunks, chunk));
      cuts.push_back(data.total());
    }
  }
  plan.cut = [&cuts](size_t segment) { return cuts[segment]; };
  stream(reducer, plan, data, {});
}

// Empties this member's parcel of a block and sets its cuts. Returns where it lies in the array.
Range NetworkReduction::cut_chunk(const Plan& plan, size_t block, size_t wire_bytes) {
  Channel::Chunk& chunk = channel_.chunk(block);
  const size_t first = (block * plan.channels + group_.layout().local_index) * plan.leaves;
  const size_t begin = plan.cut(first);
  chunk.data.reset(wire_bytes);
  chunk.cuts.resize(plan.leaves + 1);
  for (size_t i = 0; i <= plan.leaves; ++i) chunk.cuts[i] = plan.cut(first + i) - begin;
  return {begin, begin + chunk.cuts.back()};
}

void NetworkReduction::stream(const Reducer& reducer, const Plan& plan,
                              const ScatterGatherList& data,
                              std::span<const ScatterGatherList> by_local_index) {
  const size_t wire = reducer.wire_bytes();
  const bool has_channel = static_cast<size_t>(group_.layout().local_index) < plan.channels;
  const bool from_input = group_.layout().local_size() == 1 && reducer.loads_verbatim() &&
                          reducer.combines_one_verbatim();
  const bool in_output = from_input && plan.pattern != Pattern::recursive_halving;
  const auto slot = [&](size_t block) {
    return group_.region().network_staging().data() + block % plan.slots() * plan.slot_size * wire;
  };
  const auto start_chunk = [&](size_t block) {
    const Range range = cut_chunk(plan, block, wire);
    ScatterGatherList& chunk = channel_.chunk(block).data;
    std::byte* staged = slot(block) + (range.begin - plan.block(block).begin) * wire;
    if (from_input) {
      data.visit(range, [&](const Piece& piece) {
        chunk.append(piece.input, in_output ? piece.output : staged + piece.position * wire,
                     piece.count);
      });
    } else {
      chunk.append(staged, staged, range.size());
    }
    channel_.start(block);
  };

  NodeReduction local(group_, reducer, data, by_local_index);
  if (has_channel) channel_.open(reducer, plan.pattern, plan.blocks);
  for (size_t step = 0; step < plan.blocks + plan.delay; ++step) {
    if (has_channel) channel_.begin_step(step);
    if (step < plan.blocks) {
      if (!from_input) local.collect(plan.block(step), slot(step));
      if (has_channel) start_chunk(step);
    }
    if (step < plan.delay || in_output) continue;
    if (step >= plan.blocks) group_.sync_local();
    unpack(reducer, data, plan.block(step - plan.delay), slot(step - plan.delay));
  }
}

}  // namespace hvd
