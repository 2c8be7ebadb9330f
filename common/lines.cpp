#include "common/lines.h"

#include <algorithm>

namespace hvd {

std::string LineSplitter::feed(std::string_view bytes, std::string_view prefix) {
  std::string lines;
  while (!bytes.empty()) {
    const auto end = std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; });
    if (end == bytes.end()) {
      partial_ += bytes;
      after_return_ = false;
      return partial_.size() < kMaxLineBytes ? lines : lines + finish(prefix);
    }
    const std::string_view line(bytes.begin(), end + 1);
    if (!after_return_ || line != "\n") lines += prefix;
    lines.append(partial_).append(line);
    partial_.clear();
    after_return_ = *end == '\r';
    bytes.remove_prefix(line.size());
  }
  return lines;
}

std::string LineSplitter::finish(std::string_view prefix) {
  return partial_.empty() && !after_return_ ? "" : feed("\n", prefix);
}

}  // namespace hvd
