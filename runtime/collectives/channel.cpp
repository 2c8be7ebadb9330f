#include "runtime/collectives/channel.h"

namespace hvd {
namespace {

constexpr size_t kBeatsPerStep = 2;

using Piece = Pieces::Piece;

Share elements_of(const Lane::Parcel& parcel, Share segments) {
  return {parcel.cuts[segments.begin], parcel.cuts[segments.end]};
}

}  // namespace

size_t Lane::beats_under_way(const NodeTree& tree, Route route) {
  const auto levels = static_cast<size_t>(std::countr_zero(tree.seats));
  return kBeatsPerStep *
         ((route == Route::halve_double ? 2 : 1) * levels + (tree.pairs > 0 ? 2 : 0));
}

void Lane::plan(Route route) {
  const Layout& layout = team_.layout();
  const NodeTree tree(layout.members.size());
  const auto node = static_cast<size_t>(layout.my_node);
  const size_t seat = tree.seat_of(node);
  const auto peer_on = [&](size_t other) { return layout.members[other][layout.my_place]; };
  const Share all{0, tree.seats};
  const size_t own = tree.segment_of(seat);
  const Share result = route == Route::halve ? Share{own, own + 1} : all;

  steps_.assign(beats_under_way(tree, route) / kBeatsPerStep, {});
  if (node != tree.node_in(seat)) {
    steps_.front() = {.peer = peer_on(node - 1), .give = all, .is_first = true};
    steps_.back() = {.peer = peer_on(node - 1), .take = result};
    return;
  }
  const bool stands_in = seat < tree.pairs;
  if (stands_in) {
    steps_.front() = {peer_on(node + 1), {}, all, true, true, true};
    steps_.back() = {.peer = peer_on(node + 1), .give = result};
  }
  size_t up = tree.pairs > 0 ? 1 : 0;
  Share keep = all;
  for (size_t bit = 1; bit < tree.seats; bit *= 2, ++up) {
    const int peer = peer_on(tree.node_in(seat ^ bit));
    const bool earlier = (seat & bit) == 0;
    Share give = all;
    if (route != Route::exchange_all) {
      give = {keep.begin + keep.size() / 2, keep.end};
      keep.end = give.begin;
      if (!earlier) std::swap(keep, give);
    }
    steps_[up] = {peer, give, keep, true, earlier, bit == 1 && !stands_in, 2 * bit == tree.seats};
    steps_[up].level = std::countr_zero(bit);
    if (route == Route::halve_double) steps_[steps_.size() - 1 - up] = {peer, keep, give};
  }
}

void Lane::open(const Reducer& reducer, Route route, size_t parcels) {
  reducer_ = &reducer;
  parcel_count_ = parcels;
  plan(route);
  parcels_.resize(std::max(parcels_.size(), kBeatsPerStep * steps_.size()));
  scratch_.resize(std::max(scratch_.size(), kBeatsPerStep * steps_.size()));
  std::vector<int> peers;
  for (const Step& step : steps_) {
    if (step.peer >= 0) peers.push_back(step.peer);
  }
  conveyor_.open(peers);
}

void Lane::begin_beat(size_t beat) {
  conveyor_.finish_previous_beat();
  // The oldest parcel first, which frees each step's scratch before the next parcel needs it.
  for (size_t step = std::min(steps_.size(), beat / kBeatsPerStep); step-- > 0;) {
    const size_t index = beat - kBeatsPerStep * (step + 1);
    if (index >= parcel_count_) continue;
    if (steps_[step].merges) merge(step, index);
    if (step + 1 < steps_.size()) post(step + 1, index);
  }
}

void Lane::start(size_t index) {
  post(0, index);
}

void Lane::post(size_t step, size_t index) {
  const Step& now = steps_[step];
  if (now.peer < 0) return;
  const Parcel& mine = parcel(index);
  const size_t wire = reducer_->wire_bytes();
  mine.data.visit(elements_of(mine, now.give), [&](const Piece& piece) {
    conveyor_.send(now.peer, now.is_first ? piece.input : piece.output, piece.count * wire);
  });
  const Share take = elements_of(mine, now.take);
  if (now.merges) {
    std::vector<std::byte>& theirs = scratch(step, index);
    if (theirs.size() < take.size() * wire) theirs.resize(take.size() * wire);
    conveyor_.receive(now.peer, theirs.data(), take.size() * wire);
  } else {
    mine.data.visit(take, [&](const Piece& piece) {
      conveyor_.receive(now.peer, piece.output, piece.count * wire);
    });
  }
  conveyor_.pump();
}

void Lane::merge(size_t step, size_t index) {
  const Step& now = steps_[step];
  const Parcel& mine = parcel(index);
  const bool stores = now.completes && reducer_->keeps_width() && !reducer_->stores_verbatim();
  mine.data.visit(elements_of(mine, now.take), [&](const Piece& piece) {
    std::array<const std::byte*, 2> operands{
        now.is_first ? piece.input : piece.output,
        scratch(step, index).data() + piece.position * reducer_->wire_bytes()};
    if (!now.mine_first) std::swap(operands[0], operands[1]);
    reducer_->combine_pair(piece.output, operands, piece.count, now.level);
    if (stores) reducer_->store(piece.output, piece.output, piece.count);
  });
}

}  // namespace hvd
