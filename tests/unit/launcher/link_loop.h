#pragma once

#include "common/event_loop.h"

namespace hvd {

// All links of a process must share one loop, to which gRPC's threads post until the process exits.
inline EventLoop& link_loop() {
  static auto* const made = new EventLoop;
  return *made;
}

}  // namespace hvd
