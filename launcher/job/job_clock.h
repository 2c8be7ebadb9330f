// The time that a policy is told. It stands still while the launcher cannot hear the workers,
// because it is suspended or cut off, so that none misses a deadline for that. It also does while a
// rank is at a breakpoint.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "common/event_loop.h"
#include "launcher/policy/alarm.h"

namespace hvd {

class JobClock {
 public:
  static constexpr Seconds kPeriod{1};

  JobClock(EventLoop& loop, std::function<bool()> should_pause)
      : should_pause_(std::move(should_pause)), timer_(loop) {
    timer_.start(kPeriod, [this] { update(); });
  }

  [[nodiscard]] Seconds now() const {
    if (is_paused_) return counted_;
    return counted_ + std::min<Seconds>(std::chrono::steady_clock::now() - updated_, 3 * kPeriod);
  }
  [[nodiscard]] bool is_paused() const { return is_paused_; }

  void update() {
    counted_ = now();
    updated_ = std::chrono::steady_clock::now();
    is_paused_ = should_pause_();
    timer_.start(kPeriod, [this] { update(); });
  }

 private:
  std::function<bool()> should_pause_;
  Timer timer_;
  std::chrono::steady_clock::time_point updated_ = std::chrono::steady_clock::now();
  Seconds counted_ = updated_.time_since_epoch();
  bool is_paused_ = false;
};

}  // namespace hvd
