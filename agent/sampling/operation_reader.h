// Follows a worker's flight recorder, and turns its operations into a trace's records.
#pragma once

#include <array>
#include <string>

#include "proto/flight_recorder.h"

namespace hvd {

class OperationReader {
 public:
  // It leaves out the operations that have ended by now. Each call gets the same `buffer`.
  explicit OperationReader(const flight_recorder::Buffer& buffer);

  // Returns those that have ended since the last call, as far as the buffer still has them.
  std::string read(const flight_recorder::Buffer& buffer);
  // The same, with those in flight, and a warning if any were missed.
  std::string finish(const flight_recorder::Buffer& buffer);

 private:
  std::string scan(const flight_recorder::Buffer& buffer, bool with_pending);

  // By entry: the number of the last operation that has been read there.
  std::array<uint64_t, std::tuple_size_v<decltype(flight_recorder::Buffer::entries)>> numbers_{};
  uint64_t ended_ = 0;      // The buffer's count at the last scan.
  uint64_t accounted_ = 0;  // What that would be if none had been missed.
};

}  // namespace hvd
