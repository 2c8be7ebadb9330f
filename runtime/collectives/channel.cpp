#include "runtime/collectives/channel.h"

namespace hvd {
namespace {

constexpr size_t kStepsPerExchange = 2;

Range elements_of(const Channel::Chunk& chunk, Range segments) {
  return {chunk.cuts[segments.begin], chunk.cuts[segments.end]};
}

}  // namespace

size_t Channel::pipeline_depth(const NodeTree& tree, Pattern pattern) {
  const auto levels = static_cast<size_t>(std::countr_zero(tree.leaves));
  return kStepsPerExchange *
         ((pattern == Pattern::rabenseifner ? 2 : 1) * levels + (tree.pairs > 0 ? 2 : 0));
}

void Channel::plan(Pattern pattern) {
  const Layout& layout = peers_.layout;
  const NodeTree tree(layout.members.size());
  const auto node = static_cast<size_t>(layout.node);
  const size_t leaf = tree.leaf_of(node);
  const auto peer_on = [&](size_t other) { return layout.members[other][layout.local_index]; };
  const Range all{0, tree.leaves};
  const size_t own = tree.segment_of(leaf);
  const Range result = pattern == Pattern::recursive_halving ? Range{own, own + 1} : all;

  exchanges_.assign(pipeline_depth(tree, pattern) / kStepsPerExchange, {});
  if (node != tree.node_in(leaf)) {
    exchanges_.front() = {.peer = peer_on(node - 1), .send = all, .is_first = true};
    exchanges_.back() = {.peer = peer_on(node - 1), .receive = result};
    return;
  }
  const bool stands_in = leaf < tree.pairs;
  if (stands_in) {
    exchanges_.front() = {.peer = peer_on(node + 1),
                          .receive = all,
                          .merges = true,
                          .mine_first = true,
                          .is_first = true};
    exchanges_.back() = {.peer = peer_on(node + 1), .send = result};
  }
  size_t up = tree.pairs > 0 ? 1 : 0;
  Range keep = all;
  for (size_t bit = 1; bit < tree.leaves; bit *= 2, ++up) {
    const int peer = peer_on(tree.node_in(leaf ^ bit));
    const bool earlier = (leaf & bit) == 0;
    Range send = all;
    if (pattern != Pattern::recursive_doubling) {
      send = {keep.begin + keep.size() / 2, keep.end};
      keep.end = send.begin;
      if (!earlier) std::swap(keep, send);
    }
    exchanges_[up] = {.peer = peer,
                      .send = send,
                      .receive = keep,
                      .merges = true,
                      .mine_first = earlier,
                      .is_first = bit == 1 && !stands_in,
                      .completes = 2 * bit == tree.leaves,
                      .level = std::countr_zero(bit)};
    if (pattern != Pattern::rabenseifner) continue;
    exchanges_[exchanges_.size() - 1 - up] = {.peer = peer, .send = keep, .receive = send};
  }
}

void Channel::open(const Reducer& reducer, Pattern pattern, size_t chunks) {
  reducer_ = &reducer;
  chunk_count_ = chunks;
  plan(pattern);
  chunks_.resize(std::max(chunks_.size(), kStepsPerExchange * exchanges_.size()));
  scratch_.resize(std::max(scratch_.size(), kStepsPerExchange * exchanges_.size()));
  std::vector<int> peers;
  for (const Exchange& exchange : exchanges_) {
    if (exchange.peer >= 0) peers.push_back(exchange.peer);
  }
  peers_.remote.open(peers);
}

void Channel::begin_step(size_t step) {
  peers_.remote.finish_previous_step();
  // The oldest chunk goes first, which frees each exchange's scratch for the next chunk.
  for (size_t exchange = std::min(exchanges_.size(), step / kStepsPerExchange); exchange-- > 0;) {
    const size_t index = step - kStepsPerExchange * (exchange + 1);
    if (index >= chunk_count_) continue;
    if (exchanges_[exchange].merges) merge(exchange, index);
    if (exchange + 1 < exchanges_.size()) post(exchange + 1, index);
  }
}

void Channel::post(size_t exchange, size_t index) {
  const Exchange& now = exchanges_[exchange];
  if (now.peer < 0) return;
  const Chunk& mine = chunk(index);
  const size_t wire = reducer_->wire_bytes();
  mine.data.visit(elements_of(mine, now.send), [&](const Piece& piece) {
    peers_.remote.send(now.peer, now.is_first ? piece.input : piece.output, piece.count * wire);
  });
  const Range receive = elements_of(mine, now.receive);
  if (now.merges) {
    std::vector<std::byte>& theirs = scratch(exchange, index);
    if (theirs.size() < receive.size() * wire) theirs.resize(receive.size() * wire);
    peers_.remote.receive(now.peer, theirs.data(), receive.size() * wire);
  } else {
    mine.data.visit(receive, [&](const Piece& piece) {
      peers_.remote.receive(now.peer, piece.output, piece.count * wire);
    });
  }
  peers_.remote.progress();
}

void Channel::merge(size_t exchange, size_t index) {
  const Exchange& now = exchanges_[exchange];
  const Chunk& mine = chunk(index);
  const bool stores = now.completes && reducer_->keeps_width() && !reducer_->stores_verbatim();
  mine.data.visit(elements_of(mine, now.receive), [&](const Piece& piece) {
    std::array<const std::byte*, 2> operands{
        now.is_first ? piece.input : piece.output,
        scratch(exchange, index).data() + piece.position * reducer_->wire_bytes()};
    if (!now.mine_first) std::swap(operands[0], operands[1]);
    reducer_->combine_pair(piece.output, operands, piece.count, now.level);
    if (stores) reducer_->store(piece.output, piece.output, piece.count);
  });
}

}  // namespace hvd
