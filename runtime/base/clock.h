#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

namespace hvd {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

// The result saturates at ten years, so that it can be added to any present time.
inline Duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, 3e8)));
}

inline long whole_seconds(Duration duration) {
  return std::chrono::round<std::chrono::seconds>(duration).count();
}

// condition_variable::wait_until, except that kNever is safe: a C++ library built for glibc before
// 2.30 converts the deadline to another clock, where it overflows into the past.
template <typename Condition, typename Lock, typename... Ready>
void wait_until(Condition& condition, Lock& lock, Time deadline, Ready... ready) {
  if (deadline == kNever) {
    condition.wait(lock, ready...);
  } else {
    condition.wait_until(lock, deadline, ready...);
  }
}

// Returns the timeout for poll() that ends no earlier than `deadline`.
inline int poll_timeout(Time deadline) {
  if (deadline == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<long long>(left, 0, 1 << 30));
}

// A slow, blocking call runs this every kCancelCheckInterval. It throws to cancel the call.
using CancelCheck = std::function<void()>;

inline constexpr std::chrono::milliseconds kCancelCheckInterval{50};

}  // namespace hvd
