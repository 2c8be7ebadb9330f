#pragma once

#include <span>

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// Collective: copies each member's bytes to everyone. `by_member[m]` says where m's bytes go on
// this rank and, for this rank's own, where they come from. Sizes may differ and be zero, so this
// is broadcast as well as allgather.
void gather_to_all(ProcessGroup& group, std::span<const ScatterGatherList> by_member);

}  // namespace hvd
