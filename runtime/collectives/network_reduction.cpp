#include "runtime/collectives/network_reduction.h"

#include "runtime/collectives/node_reduction.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

// One TCP stream cannot fill a fast link, but a stream is not worth its latency for less than this.
constexpr size_t kMaxLanes = 4;
constexpr size_t kBytesPerLane = size_t{256} << 10;
// Up to here the extra exchanges of halving cost more than the work that they save.
constexpr size_t kExchangeAllBytes = size_t{64} << 10;

using Piece = Pieces::Piece;
using Route = Lane::Route;

void unpack(const Reducer& reducer, const Pieces& data, Share block, const std::byte* results) {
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

NetworkReduction::Plan NetworkReduction::plan_for(Route route, size_t count,
                                                  size_t wire_bytes) const {
  const NodeTree tree(team_.layout().members.size());
  Plan plan{route, tree.seats, Lane::beats_under_way(tree, route)};
  plan.lanes = std::min(kMaxLanes, divide_up(count * wire_bytes, kBytesPerLane));
  for (const auto& node : team_.layout().members) plan.lanes = std::min(plan.lanes, node.size());
  // Rounding can give each of a block's segments one element more than its fraction.
  const size_t excess = plan.lanes * plan.seats;
  const size_t room = team_.segment().ring().size() / plan.slots() / wire_bytes - excess;
  const size_t wanted = plan.lanes * team_.tuning().parcel_bytes / wire_bytes;
  plan.blocks = divide_up(count, std::min(room, wanted));
  plan.slot_size = divide_up(count, plan.blocks) + excess;
  return plan;
}

void NetworkReduction::run(const Reducer& reducer, const Pieces& data,
                           std::span<const Pieces> by_place) {
  const size_t count = data.total();
  const bool small = count * reducer.wire_bytes() <= kExchangeAllBytes;
  Plan plan =
      plan_for(small ? Route::exchange_all : Route::halve_double, count, reducer.wire_bytes());
  plan.cut = [count, segments = plan.segments()](size_t segment) {
    return share_of(count, segments, segment).begin;
  };
  stream(reducer, plan, data, by_place);
}

// The array is put in an order in which each parcel has a fraction of every seat's rows, in the
// segment that halving leaves on that seat.
void NetworkReduction::scatter(const Reducer& reducer, std::span<const Pieces> by_member) {
  const Layout& layout = team_.layout();
  const NodeTree tree(layout.members.size());
  const Pieces empty(by_member[0].element_bytes());
  std::vector<Pieces> by_segment(tree.seats, empty);
  size_t count = 0;
  for (size_t member = 0; member < by_member.size(); ++member) {
    const Pieces& rows = by_member[member];
    by_segment[tree.segment_of(tree.seat_of(layout.node_of[member]))].append(rows,
                                                                             {0, rows.total()});
    count += rows.total();
  }

  Plan plan = plan_for(Route::halve, count, reducer.wire_bytes());
  const size_t parcels = plan.blocks * plan.lanes;
  Pieces data = empty;
  std::vector<size_t> cuts{0};
  for (size_t parcel = 0; parcel < parcels; ++parcel) {
    for (const Pieces& rows : by_segment) {
      data.append(rows, share_of(rows.total(), parcels, parcel));
      cuts.push_back(data.total());
    }
  }
  plan.cut = [&cuts](size_t segment) { return cuts[segment]; };
  stream(reducer, plan, data, {});
}

// Empties this member's parcel of a block and sets its cuts. Returns where it lies in the array.
Share NetworkReduction::cut_parcel(const Plan& plan, size_t block, size_t wire_bytes) {
  Lane::Parcel& parcel = lane_.parcel(block);
  const size_t first = (block * plan.lanes + team_.layout().my_place) * plan.seats;
  const size_t begin = plan.cut(first);
  parcel.data.reset(wire_bytes);
  parcel.cuts.resize(plan.seats + 1);
  for (size_t i = 0; i <= plan.seats; ++i) parcel.cuts[i] = plan.cut(first + i) - begin;
  return {begin, begin + parcel.cuts.back()};
}

void NetworkReduction::stream(const Reducer& reducer, const Plan& plan, const Pieces& data,
                              std::span<const Pieces> by_place) {
  const size_t wire = reducer.wire_bytes();
  const bool has_lane = static_cast<size_t>(team_.layout().my_place) < plan.lanes;
  const bool from_input = team_.layout().local_size() == 1 && reducer.loads_verbatim() &&
                          reducer.combines_one_verbatim();
  const bool in_output = from_input && plan.route != Route::halve;
  const auto slot = [&](size_t block) {
    return team_.segment().ring().data() + block % plan.slots() * plan.slot_size * wire;
  };
  const auto start_parcel = [&](size_t block) {
    const Share range = cut_parcel(plan, block, wire);
    Pieces& parcel = lane_.parcel(block).data;
    std::byte* in_ring = slot(block) + (range.begin - plan.block(block).begin) * wire;
    if (from_input) {
      data.visit(range, [&](const Piece& piece) {
        parcel.append(piece.input, in_output ? piece.output : in_ring + piece.position * wire,
                      piece.count);
      });
    } else {
      parcel.append(in_ring, in_ring, range.size());
    }
    lane_.start(block);
  };

  WindowReduction local(team_, reducer, data, by_place);
  if (has_lane) lane_.open(reducer, plan.route, plan.blocks);
  for (size_t beat = 0; beat < plan.blocks + plan.delay; ++beat) {
    if (has_lane) lane_.begin_beat(beat);
    if (beat < plan.blocks) {
      if (!from_input) local.collect(plan.block(beat), slot(beat));
      if (has_lane) start_parcel(beat);
    }
    if (beat < plan.delay || in_output) continue;
    if (beat >= plan.blocks) team_.sync_local();
    unpack(reducer, data, plan.block(beat - plan.delay), slot(beat - plan.delay));
  }
}

}  // namespace hvd
