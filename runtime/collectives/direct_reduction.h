#pragma once

#include <span>

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// For a team on one node: replaces every member's array with the reduction of all, where they lie.
// `by_place` is from PeerMemory::locate, and the reducer must keep the elements' width.
//
// There is no barrier until the end. Each member starts on its own share of the chunks and then
// helps with the others', so one that is busy computing or has lost its core holds nobody up.
class InPlaceReduction {
 public:
  // Construct it before the barrier that precedes run().
  explicit InPlaceReduction(Team& team);

  void run(const Reducer& reducer, std::span<const Pieces> by_place);

 private:
  Team& team_;
};

}  // namespace hvd
