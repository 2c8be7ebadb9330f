// Cuts one worker's stream into whole, prefixed lines.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace hvd {

class LineCutter {
 public:
  // A longer line is broken, so that a stream without line ends cannot fill our memory.
  static constexpr size_t kLongestLine = size_t{4} << 20;

  // The lines that `bytes` completes. "\n", "\r" and "\r\n" each end one, and are kept.
  std::string feed(std::string_view bytes, std::string_view prefix);
  // What the stream ended with, made a whole line.
  std::string finish(std::string_view prefix);
  // The line that has begun.
  [[nodiscard]] std::string_view tail() const { return partial_; }

 private:
  std::string partial_;
  bool after_return_ = false;
};

}  // namespace hvd
