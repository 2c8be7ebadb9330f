// The one order in which nodes' partial results are combined, whatever the algorithm.
//
// With P the largest power of two that is at most the node count, the surplus is removed first:
// nodes (0,1), (2,3) ... pair up until P are left. Those P "seats" then form a balanced tree of
// neighbours: (0,1), (2,3), then (01,23), and so on. The earlier operand is always on the left.
#pragma once

#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#include "runtime/kernels/reducer.h"
#include "runtime/transport/team.h"

namespace hvd {

// Reduces `count` wire elements at `data`, in place, with the ranks that have this rank's place on
// the other nodes. Small counts take log2(P) exchanges of everything. Large ones halve and then
// double, so a rank sends at most twice its data, and once more if it stands in for a neighbour.
void reduce_across_nodes(Team& team, const Reducer& reducer, std::byte* data, size_t count,
                         std::vector<std::byte>& scratch);

// The same tree within one process. The total replaces the first of `by_node`.
void reduce_like_nodes(const Reducer& reducer, std::span<std::byte* const> by_node, size_t count);

}  // namespace hvd
