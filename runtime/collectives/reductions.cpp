#include "runtime/collectives/reductions.h"

#include "runtime/kernels/float_mode.h"

namespace hvd {
namespace {

// Walks the node tree within one process. The total replaces the first of `by_node`.
void reduce_like_nodes(const Reducer& reducer, std::span<std::byte* const> by_node, size_t count) {
  const NodeTree tree(by_node.size());
  const auto absorb = [&](size_t left, size_t right, int level) {
    const std::array<const std::byte*, 2> operands{by_node[left], by_node[right]};
    reducer.combine_pair(by_node[left], operands, count, level);
  };
  for (size_t pair = 0; pair < tree.pairs; ++pair) absorb(2 * pair, 2 * pair + 1, -1);
  for (size_t bit = 1; bit < tree.leaves; bit *= 2) {
    for (size_t leaf = 0; leaf < tree.leaves; leaf += 2 * bit) {
      absorb(tree.node_in(leaf), tree.node_in(leaf + bit), std::countr_zero(bit));
    }
  }
}

}  // namespace

Reductions::Reductions(Peers& peers) : peers_(peers), peer_memory_(peers), channel_(peers) {
  const Layout& layout = peers.layout;
  const NodeTree tree(layout.members.size());
  const size_t max_local = std::ranges::max(layout.members, {}, &std::vector<int>::size).size();
  tree_ = {.members = layout.ranks.size(),
           .max_before_pairs = max_local * (tree.pairs > 0 ? 2 : 1),
           .pair_levels = std::countr_zero(tree.leaves)};
}

void Reductions::make_reducer(const ReduceSpec& spec) {
  const DefaultFloatMode float_mode;  // An average's factor is rounded here.
  reducer_.emplace(spec, tree_);
}

void Reductions::allreduce(const ReduceSpec& spec, const SgList& data,
                           std::span<const SgList> mapped) {
  run_collective(OpKind::allreduce, {peers_, {&data, 1}, &reducer_for(spec), &channel_, mapped});
}

void Reductions::reducescatter(const ReduceSpec& spec, std::span<const SgList> by_member) {
  run_collective(OpKind::reducescatter, {peers_, by_member, &reducer_for(spec), &channel_});
}

void Reductions::allreduce_shared(const ReduceSpec& spec,
                                  std::span<const SharedTensor> tensors) try {
  const Layout& layout = peers_.layout;
  SgList data(size_of(spec.dtype));
  for (const SharedTensor& tensor : tensors) data.append(tensor.data, tensor.data, tensor.count);
  if (layout.local_size() == 1 || (layout.nodes() > 1 && !reducer_for(spec).loads_verbatim())) {
    return allreduce(spec, data);
  }
  // allreduce_direct needs the counter reset before a barrier, which locate() has.
  peers_.local.my_flags().chunks_taken.store(0, std::memory_order_relaxed);
  const std::vector<SgList> mapped = peer_memory_.locate(tensors, data.element_bytes());
  allreduce(spec, data, mapped);
  for (const SharedTensor& tensor : tensors) {
    if (mapped.empty() || tensor.block->is_shared()) continue;
    fail(ErrorKind::aborted, "its shared memory was in an operation of another set that failed");
  }
} catch (...) {
  for (const SharedTensor& tensor : tensors) tensor.block->make_private();
  throw;
}

void Reductions::reduce_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                                std::byte* output, size_t count) {
  if (count == 0) return;
  const DefaultFloatMode float_mode;
  const Layout& layout = peers_.layout;
  if (layout.nodes() == 1 && reducer.stores_verbatim()) {
    return reducer.combine(output, nullptr, by_member, count);
  }
  const size_t bytes = count * reducer.wire_bytes();
  if (scratch_.size() < layout.members.size() * bytes)
    scratch_.resize(layout.members.size() * bytes);
  std::vector<std::byte*> by_node;
  by_node.reserve(layout.members.size());
  for (const std::vector<int>& members : layout.members) {
    sources_.clear();
    for (const int group_rank : members) sources_.push_back(by_member[group_rank]);
    by_node.push_back(scratch_.data() + by_node.size() * bytes);
    reducer.combine(by_node.back(), nullptr, sources_, count);
  }
  reduce_like_nodes(reducer, by_node, count);
  reducer.store(output, by_node[0], count);
}

}  // namespace hvd
