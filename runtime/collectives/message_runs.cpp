#include "runtime/collectives/message_runs.h"

#include <algorithm>

#include "common/wire.h"

namespace hvd {

void MessageRuns::clear() {
  runs_.clear();
  texts_.clear();
}

void MessageRuns::append(std::string_view message, size_t count) {
  if (!runs_.empty() && text_of(runs_.back()) == message) {
    runs_.back().count += count;
    return;
  }
  runs_.push_back({texts_.size(), message.size(), count});
  texts_ += message;
}

void MessageRuns::encode(size_t count, std::string& out) const {
  for (auto run = runs_.begin(); count > 0; ++run) {
    const size_t taken = std::min(count, run->count);
    WireWriter(out).number(taken).bytes(text_of(*run));
    count -= taken;
  }
}

void MessageRuns::append_encoded(std::string_view encoded, size_t count, size_t longest) {
  WireReader in(encoded);
  while (count > 0 || !in.done()) {
    const size_t repeats = in.number();
    const std::string_view message = in.bytes();
    if (repeats == 0 || repeats > count || message.size() > longest) {
      fail(ErrorKind::system, "received a malformed round of agreement");
    }
    append(message, repeats);
    count -= repeats;
  }
}

}  // namespace hvd
