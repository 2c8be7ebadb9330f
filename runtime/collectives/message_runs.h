#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "common/wire.h"

namespace hvd {

// A sequence of members' messages, in which equal neighbours are kept and sent once. Ranks mostly
// say the same, and then its size does not depend on their number.
class MessageRuns {
 public:
  void clear() {
    runs_.clear();
    texts_.clear();
  }
  void append(std::string_view message, size_t count = 1) {
    if (!runs_.empty() && text_of(runs_.back()) == message) {
      runs_.back().count += count;
      return;
    }
    runs_.push_back({texts_.size(), message.size(), count});
    texts_ += message;
  }

  // Appends the first `count` messages to `out`.
  void encode(size_t count, std::string& out) const {
    for (auto run = runs_.begin(); count > 0; ++run) {
      const size_t taken = std::min(count, run->count);
      WireWriter(out).number(taken).bytes(text_of(*run));
      count -= taken;
    }
  }
  // Throws unless `encoded` holds exactly `count` messages of at most `longest` bytes.
  void append_encoded(std::string_view encoded, size_t count, size_t longest) {
    WireReader in(encoded);
    while (count > 0 || !in.done()) {
      const size_t repeats = in.number();
      const std::string_view message = in.bytes();
      if (repeats == 0 || repeats > count || message.size() > longest) {
        fail(ErrorKind::system, "received a malformed round of negotiation");
      }
      append(message, repeats);
      count -= repeats;
    }
  }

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
