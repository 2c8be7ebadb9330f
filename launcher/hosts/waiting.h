// Helps the steps of a launch that run the loop until something has happened.
#pragma once

#include <chrono>
#include <functional>
#include <utility>

#include "common/event_loop.h"

namespace hvd {

// Returns whether `done` has come to hold within the limit.
inline bool run_at_most(EventLoop& loop, std::chrono::duration<double> limit,
                        const std::function<bool()>& done) {
  bool expired = false;
  Timer timer(loop);
  timer.start(limit, [&expired] { expired = true; });
  loop.run_until([&] { return expired || done(); });
  return done();
}

// Calls back after 3 s, 12 s, 48 s and so on, for as long as it lives.
class Reminder {
 public:
  Reminder(EventLoop& loop, Callback remind) : timer_(loop), remind_(std::move(remind)) {
    schedule(std::chrono::seconds(0), std::chrono::seconds(3));
  }

 private:
  void schedule(std::chrono::seconds waited, std::chrono::seconds next) {
    timer_.start(next - waited, [this, next] {
      schedule(next, next * 4);
      remind_();
    });
  }

  Timer timer_;
  Callback remind_;
};

}  // namespace hvd
