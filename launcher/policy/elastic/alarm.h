// How the pure state machines of an elastic job tell the time.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

namespace hvd::elastic {

using Time = std::chrono::duration<double>;  // From any fixed moment.

inline constexpr Time kNever{std::numeric_limits<double>::infinity()};

// Serves one pass of decisions, and notes when the next is needed.
struct Alarm {
  Time now;
  Time next = kNever;

  bool is_due(Time when) {
    if (when > now) next = std::min(next, when);
    return when <= now;
  }
};

}  // namespace hvd::elastic
