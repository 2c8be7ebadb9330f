#pragma once

#include <span>

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// For a team on one node: replaces every member's array with the reduction of all, where they lie.
// `by_local_index` is from PeerMemory::locate, and the reducer must keep the elements' width.
//
// There is no barrier until the end. Each member starts on its own share of the chunks and then
// helps with the others', so one that is busy computing or has lost its core holds nobody up.
class DirectReduction {
 public:
  // Construct it before the barrier that precedes run().
  explicit DirectReduction(ProcessGroup& group);

  void run(const Reducer& reducer, std::span<const ScatterGatherList> by_local_index);

 private:
  ProcessGroup& group_;
};

}  // namespace hvd
