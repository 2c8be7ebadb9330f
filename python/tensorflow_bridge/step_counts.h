// Counts a graph's training steps. A variable would have to be initialised, saved and tracked.
#pragma once

#include <cstdint>

namespace hvd::tf {

// Returns the new count. An unknown counter, as in a graph that another process saved, stays at 0.
int32_t count_step(int32_t counter);

}  // namespace hvd::tf
