#pragma once

#include <cstddef>
#include <functional>

#include "runtime/transport/team.h"

namespace hvd {

// The bytes that one member sends to another. It must be the same function on all of them.
using Traffic = std::function<size_t(int from, int to)>;

// Collective. `input` holds this rank's blocks in order of receiver; `output` gets the blocks for
// it in order of sender.
void alltoall(Team& team, const Traffic& traffic, const std::byte* input, std::byte* output);

}  // namespace hvd
