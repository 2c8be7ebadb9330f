#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace hvd {

// A sequence of members' messages, in which equal neighbours are kept and sent once. Ranks mostly
// say the same, and then its size does not depend on their number.
class MessageRuns {
 public:
  void clear();
  void append(std::string_view message, size_t count = 1);

  // Appends the first `count` messages to `out`.
  void encode(size_t count, std::string& out) const;
  // Throws unless `encoded` holds exactly `count` messages of at most `longest` bytes.
  void append_encoded(std::string_view encoded, size_t count, size_t longest);

  struct Run {
    size_t begin, length;  // In texts().
    size_t count;
  };
  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  [[nodiscard]] std::string_view texts() const { return texts_; }

 private:
  [[nodiscard]] std::string_view text_of(const Run& run) const {
    return texts().substr(run.begin, run.length);
  }

  std::vector<Run> runs_;
  std::string texts_;
};

}  // namespace hvd
