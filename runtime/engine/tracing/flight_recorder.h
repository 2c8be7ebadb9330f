#pragma once

#include <mutex>
#include <string_view>

#include "proto/flight_recorder.h"
#include "runtime/engine/tracing/step_detector.h"

namespace hvd {

// Writes the buffer of proto/flight_recorder.h, or nothing if it has none. Any thread may call it.
class FlightRecorder {
 public:
  // Returns the buffer that this process's agent has provided, or null. It stays mapped for good.
  static flight_recorder::Buffer* process_buffer();

  // Counts its own life as time for which the script has waited. Threads that wait at once may
  // each add their time, or lose some, which an estimate can bear.
  class Blocked {
   public:
    Blocked();
    Blocked(const Blocked&) = delete;
    ~Blocked();

   private:
    flight_recorder::Progress* progress_;
    int64_t since_;
  };

  // Marks the start of init, on the calling thread.
  explicit FlightRecorder(flight_recorder::Buffer* buffer);

  void enter(flight_recorder::Phase phase);
  void set_membership(uint64_t context_id, bool is_member);

  // Returns an id for end(), which is never 0.
  uint64_t begin(uint64_t set, std::string_view name);
  void end(uint64_t record_id);
  // Records an operation that has taken no time.
  void add_ended(uint64_t set, std::string_view name);

  // A GPU operation ends in two steps, in either order. Its time on the device does not count as
  // waiting, or a rank with a slow GPU would seem to wait as much as those that it holds up.
  void stop_waiting();
  void end_on_device(uint64_t record_id);
  void set_wait(uint64_t record_id, flight_recorder::Wait wait);

  // Adds one to a counter of the links to `host`.
  using FaultCounter = std::atomic<uint32_t> flight_recorder::LinkFaults::*;
  void count_fault(std::string_view host, FaultCounter counter);

 private:
  uint64_t open_entry(uint64_t set, std::string_view name, int64_t now);
  void count_step(int64_t now);
  void close_entry(uint64_t record_id, int64_t now);
  void close_wait(int64_t now);

  flight_recorder::Buffer* buffer_;
  std::mutex mutex_;
  size_t in_flight_ = 0;
  size_t waiting_ = 0;
  uint64_t last_number_ = 0;
  StepDetector steps_;
};

}  // namespace hvd
