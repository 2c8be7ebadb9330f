// Tells whether the kernel's out-of-memory killer has struck lately. Users cannot read the kernel's
// log, so this follows the count of kills in our memory cgroup, which the workers share.
#pragma once

#include <cstdint>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class OomWatch {
 public:
  explicit OomWatch(EventLoop& loop);

  // In the last half minute or more: a process with much memory takes many seconds to die.
  [[nodiscard]] bool struck_lately() const { return count() > older_; }

 private:
  [[nodiscard]] int64_t count() const;
  void sample();

  std::string path_;
  Timer timer_;
  int64_t older_ = 0;
  int64_t newer_ = 0;
};

}  // namespace hvd
