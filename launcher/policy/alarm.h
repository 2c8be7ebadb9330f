// How the policies tell the time. They read no clock: their caller passes the time in.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

namespace hvd {

using Seconds = std::chrono::duration<double>;  // A duration, or the time since any fixed moment.

inline constexpr Seconds kNever{std::numeric_limits<double>::infinity()};

// An alarm serves one tick. It notes the earliest deadline that is not due yet, for the next tick.
struct Alarm {
  Seconds now;
  Seconds next = kNever;

  bool is_due(Seconds when) {
    if (when > now) next = std::min(next, when);
    return when <= now;
  }
};

}  // namespace hvd
