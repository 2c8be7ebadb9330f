// The one order in which nodes' partial results are combined, whatever the algorithm.
//
// With P the largest power of two that is at most the node count, the surplus is removed first:
// nodes (0,1), (2,3) ... pair up until P are left. Those P "seats" then form a balanced tree of
// neighbours: (0,1), (2,3), then (01,23), and so on. The earlier operand is always on the left.
#pragma once

#include <bit>
#include <cstddef>
#include <span>

#include "runtime/kernels/reducer.h"

namespace hvd {

struct NodeTree {
  explicit NodeTree(size_t nodes) : leaves(std::bit_floor(nodes)), pairs(nodes - leaves) {}

  // Of a pair, the first node takes the seat.
  [[nodiscard]] size_t node_in(size_t leaf) const { return leaf < pairs ? 2 * leaf : leaf + pairs; }
  [[nodiscard]] size_t leaf_of(size_t node) const {
    return node < 2 * pairs ? node / 2 : node - pairs;
  }
  // When an array of one segment for each seat is halved up the tree, the one that a seat is left
  // with. The lowest bit of the seat chooses first.
  [[nodiscard]] size_t segment_of(size_t leaf) const {
    size_t segment = 0;
    for (size_t bit = 1; bit < leaves; bit *= 2)
      segment = 2 * segment + ((leaf & bit) != 0 ? 1 : 0);
    return segment;
  }

  size_t leaves;
  size_t pairs;
};

// The tree within one process. The total replaces the first of `by_node`.
void reduce_like_nodes(const Reducer& reducer, std::span<std::byte* const> by_node, size_t count);

}  // namespace hvd
