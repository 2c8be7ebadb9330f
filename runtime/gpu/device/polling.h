// Waits for a GPU poll, because a blocking call could not be woken when a peer dies.
#pragma once

#include <algorithm>
#include <thread>

#include "runtime/base/clock.h"

namespace hvd::gpu {

// Returns the pause before the next look, which adds at most an eighth to a wait of any length.
inline Duration polling_pause(Duration waited) {
  using std::chrono::microseconds;
  return std::clamp<Duration>(waited / 8, microseconds(10), microseconds(2000));
}

template <typename Condition>
void poll_until(const Condition& holds) {
  const Time start = Clock::now();
  while (!holds()) {
    const Duration waited = Clock::now() - start;
    // The shortest sleep takes about this long, and most of NCCL's deferred launches take less.
    if (waited < std::chrono::microseconds(100)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(polling_pause(waited));
    }
  }
}

}  // namespace hvd::gpu
