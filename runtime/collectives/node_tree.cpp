#include "runtime/collectives/node_tree.h"

#include <array>

namespace hvd {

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

}  // namespace hvd
