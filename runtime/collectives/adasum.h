#pragma once

#include <span>

#include "runtime/collectives/collectives.h"

namespace hvd {

// Collective: Adasum of each tensor, along a balanced tree of neighbouring members. Where a level
// has an odd number, the last passes up unchanged. With `average_nodes_first`, each node's mean
// takes the place of its members. `tensors` are real floats of formula.dtype.
void adasum(ProcessGroup& group, Allreduce& allreduce, const ReduceSpec& reduce_spec,
            std::span<const ScatterGatherList::Piece> tensors, bool average_nodes_first);

}  // namespace hvd
