// How the pure state machines of an elastic job tell the time.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

namespace hvd {

using Seconds = std::chrono::duration<double>;  // From any fixed moment.

inline constexpr Seconds kNever{std::numeric_limits<double>::infinity()};

// Serves one pass of decisions, and notes when the next is needed.
struct Alarm {
  Seconds now;
  Seconds next = kNever;

  bool is_due(Seconds when) {
    if (when > now) next = std::min(next, when);
    return when <= now;
  }
};

}  // namespace hvd
