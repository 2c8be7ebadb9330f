#include "runtime/collectives/collectives.h"

#include "runtime/collectives/direct_reduction.h"
#include "runtime/collectives/node_reduction.h"
#include "runtime/kernels/float_mode.h"

namespace hvd {

ReductionTree Allreduce::tree_of(const Layout& layout) {
  const NodeTree tree(layout.members.size());
  const size_t max_local = std::ranges::max(layout.members, {}, &std::vector<int>::size).size();
  return {layout.ranks.size(), max_local * (tree.pairs > 0 ? 2 : 1), std::countr_zero(tree.leaves)};
}

void Allreduce::make_reducer(const ReduceSpec& reduce_spec) {
  const DefaultFloatMode float_mode;  // An average's factor is rounded here.
  reducer_.emplace(reduce_spec, tree_);
}

void Allreduce::run(const ReduceSpec& reduce_spec, const ScatterGatherList& data) {
  if (data.total() == 0) return;
  const DefaultFloatMode float_mode;
  const Reducer& reducer = reducer_for(reduce_spec);
  if (group_.layout().nodes() > 1) return network_.run(reducer, data);
  NodeReduction(group_, reducer, data).run();
}

void Allreduce::scatter(const ReduceSpec& reduce_spec,
                        std::span<const ScatterGatherList> by_member) {
  if (std::ranges::all_of(by_member,
                          [](const ScatterGatherList& rows) { return rows.total() == 0; }))
    return;
  const DefaultFloatMode float_mode;
  const Reducer& reducer = reducer_for(reduce_spec);
  if (group_.layout().nodes() > 1) return network_.scatter(reducer, by_member);
  scatter_through_window(group_, reducer, by_member);
}

void Allreduce::run(const ReduceSpec& reduce_spec, std::span<const SharedTensor> tensors) {
  try {
    if (!run_in_place(reduce_spec, tensors)) {
      ScatterGatherList data(size_of(reduce_spec.dtype));
      for (const SharedTensor& tensor : tensors)
        data.append(tensor.data, tensor.data, tensor.count);
      run(reduce_spec, data);
    }
  } catch (...) {
    for (const SharedTensor& tensor : tensors) tensor.block->make_private();
    throw;
  }
}

bool Allreduce::run_in_place(const ReduceSpec& reduce_spec, std::span<const SharedTensor> tensors) {
  const Layout& layout = group_.layout();
  const Reducer& reducer = reducer_for(reduce_spec);
  if (layout.local_size() == 1 || (layout.nodes() > 1 && !reducer.loads_verbatim())) return false;
  DirectReduction reduction(group_);
  const std::vector<ScatterGatherList> by_local_index =
      peer_memory_.locate(tensors, size_of(reduce_spec.dtype));
  if (by_local_index.empty()) return false;
  const DefaultFloatMode float_mode;
  if (layout.nodes() > 1) {
    network_.run(reducer, by_local_index[layout.local_index], by_local_index);
  } else {
    reduction.run(reducer, by_local_index);
    group_.release_staging();
  }
  for (const SharedTensor& tensor : tensors) {
    if (tensor.block->is_shared()) continue;
    fail(ErrorKind::aborted, "its shared memory was in an operation of another set that failed");
  }
  return true;
}

void Allreduce::run_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                            std::byte* output, size_t count) {
  if (count == 0) return;
  const DefaultFloatMode float_mode;
  const Layout& layout = group_.layout();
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
