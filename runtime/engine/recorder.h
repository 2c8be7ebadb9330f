#pragma once

#include <mutex>
#include <string_view>

#include "proto/ring.h"

namespace hvd {

// Writes this rank's ring (proto/ring.h). Any thread may call it. Without a ring it does nothing.
class Recorder {
 public:
  // The ring that this process's agent has provided, or null. It stays mapped for good.
  static ring::Ring* process_ring();

  // Marks the start of init, on the calling thread.
  explicit Recorder(ring::Ring* ring);

  void enter(ring::Phase phase);
  void set_membership(uint64_t serial, bool is_member);

  // Returns a ticket for end(), which is never 0.
  uint64_t begin(uint64_t set, std::string_view name);
  void end(uint64_t ticket);

 private:
  ring::Ring* ring_;
  std::mutex mutex_;
  size_t in_flight_ = 0;
  uint64_t last_number_ = 0;
};

}  // namespace hvd
