// Tells whether the kernel's OOM killer has killed a process recently. Users cannot read the
// kernel's log, so this follows the count of kills in our memory cgroup, which the workers share.
#pragma once

#include <cstdint>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class OomWatch {
 public:
  explicit OomWatch(EventLoop& loop);

  // The window is 30 to 60 s, because a process with much memory takes many seconds to die.
  [[nodiscard]] bool killed_recently() const { return count() > older_; }

 private:
  [[nodiscard]] int64_t count() const;
  void poll_count();

  std::string path_;
  Timer timer_;
  int64_t older_ = 0;
  int64_t newer_ = 0;
};

}  // namespace hvd
