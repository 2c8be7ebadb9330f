// Counts the training steps of compiled programs, outside their state, which checkpoints hold.
// Each bridge has its own counters. horovod/_variables/step_counter.py reads and sets them.
#pragma once

#include <cstdint>

namespace hvd {

// Returns the new count. An unknown counter, as in a graph that another process saved, stays at 0.
int32_t count_step(int32_t counter);

}  // namespace hvd
