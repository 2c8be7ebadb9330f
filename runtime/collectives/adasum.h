#pragma once

#include <span>

#include "runtime/collectives/reductions.h"

namespace hvd {

// Collective: Adasum of each tensor, along a balanced tree of neighbouring members. Where a level
// has an odd number, the last passes up unchanged. With `average_nodes_first`, each node's mean
// takes the place of its members. `tensors` are real floats of formula.dtype.
void adasum(Peers& peers, Reductions& reductions, const ReduceSpec& spec,
            std::span<const Piece> tensors, bool average_nodes_first);

}  // namespace hvd
