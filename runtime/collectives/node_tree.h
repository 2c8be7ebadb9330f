// The one order in which nodes' partial results are combined, whatever the algorithm.
//
// With P the largest power of two that is at most the node count, the surplus is removed first:
// nodes (0,1), (2,3) ... pair up until P are left. Those P "leaves" then form a balanced tree of
// neighbours: (0,1), (2,3), then (01,23), and so on. The earlier operand is always on the left.
#pragma once

#include <bit>
#include <cstddef>

namespace hvd {

struct NodeTree {
  explicit NodeTree(size_t nodes) : leaves(std::bit_floor(nodes)), pairs(nodes - leaves) {}

  // The first node of a pair is the leaf.
  [[nodiscard]] size_t node_in(size_t leaf) const { return leaf < pairs ? 2 * leaf : leaf + pairs; }
  [[nodiscard]] size_t leaf_of(size_t node) const {
    return node < 2 * pairs ? node / 2 : node - pairs;
  }
  // Returns the segment that a leaf is left with when an array of one segment for each leaf is
  // halved up the tree. The lowest bit of the leaf chooses first.
  [[nodiscard]] size_t segment_of(size_t leaf) const {
    size_t segment = 0;
    for (size_t bit = 1; bit < leaves; bit *= 2)
      segment = 2 * segment + ((leaf & bit) != 0 ? 1 : 0);
    return segment;
  }

  size_t leaves;
  size_t pairs;
};

}  // namespace hvd
