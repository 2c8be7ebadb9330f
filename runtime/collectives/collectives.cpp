#include "runtime/collectives/collectives.h"

#include "runtime/collectives/direct_reduction.h"
#include "runtime/collectives/node_reduction.h"
#include "runtime/kernels/float_mode.h"

namespace hvd {

Stages Allreduce::stages_of(const Layout& layout) {
  const NodeTree tree(layout.members.size());
  const size_t most_local = std::ranges::max(layout.members, {}, &std::vector<int>::size).size();
  return {layout.ranks.size(), most_local * (tree.pairs > 0 ? 2 : 1), std::countr_zero(tree.seats)};
}

void Allreduce::make_reducer(const Formula& formula) {
  const DefaultFloatMode float_mode;  // An average's factor is rounded here.
  reducer_.emplace(formula, stages_);
}

void Allreduce::run(const Formula& formula, const Pieces& data) {
  if (data.total() == 0) return;
  const DefaultFloatMode float_mode;
  const Reducer& reducer = reducer_for(formula);
  if (team_.layout().nodes() > 1) return network_.run(reducer, data);
  WindowReduction(team_, reducer, data).run();
}

void Allreduce::scatter(const Formula& formula, std::span<const Pieces> by_member) {
  if (std::ranges::all_of(by_member, [](const Pieces& rows) { return rows.total() == 0; })) return;
  const DefaultFloatMode float_mode;
  const Reducer& reducer = reducer_for(formula);
  if (team_.layout().nodes() > 1) return network_.scatter(reducer, by_member);
  scatter_through_window(team_, reducer, by_member);
}

void Allreduce::run(const Formula& formula, std::span<const Resident> tensors) {
  try {
    if (!run_in_place(formula, tensors)) {
      Pieces data(size_of(formula.dtype));
      for (const Resident& tensor : tensors) data.append(tensor.data, tensor.data, tensor.count);
      run(formula, data);
    }
  } catch (...) {
    for (const Resident& tensor : tensors) tensor.block->withdraw();
    throw;
  }
}

bool Allreduce::run_in_place(const Formula& formula, std::span<const Resident> tensors) {
  const Layout& layout = team_.layout();
  const Reducer& reducer = reducer_for(formula);
  if (layout.local_size() == 1 || (layout.nodes() > 1 && !reducer.loads_verbatim())) return false;
  InPlaceReduction reduction(team_);
  const std::vector<Pieces> by_place = peer_memory_.locate(tensors, size_of(formula.dtype));
  if (by_place.empty()) return false;
  const DefaultFloatMode float_mode;
  if (layout.nodes() > 1) {
    network_.run(reducer, by_place[layout.my_place], by_place);
  } else {
    reduction.run(reducer, by_place);
    team_.window_is_free();
  }
  for (const Resident& tensor : tensors) {
    if (tensor.block->is_shared()) continue;
    fail(ErrorKind::aborted, "its shared memory was in an operation of another set that failed");
  }
  return true;
}

void Allreduce::run_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                            std::byte* output, size_t count) {
  if (count == 0) return;
  const DefaultFloatMode float_mode;
  const Layout& layout = team_.layout();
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
    for (const int member : members) sources_.push_back(by_member[member]);
    by_node.push_back(scratch_.data() + by_node.size() * bytes);
    reducer.combine(by_node.back(), nullptr, sources_, count);
  }
  reduce_like_nodes(reducer, by_node, count);
  reducer.store(output, by_node[0], count);
}

}  // namespace hvd
