// The system call in which another process's thread is blocked, as /proc shows it to an ancestor.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "common/fd.h"
#include "common/io.h"

namespace hvd {

struct BlockedCall {
  long number = -1;  // The number is negative if the thread is in no system call.
  uint64_t first = 0;
  uint64_t second = 0;
};

// `thread` is its directory in /proc. There is no result if we lack the permission.
inline std::optional<BlockedCall> blocked_call(const std::string& thread) {
  const std::string text = text_if_readable(thread + "/syscall");
  if (text.empty()) return std::nullopt;
  BlockedCall call;
  std::istringstream words(text);
  return words >> call.number >> std::hex >> call.first >> call.second ? call : BlockedCall{};
}

// Reads what an argument points to, or as much of it as can be read.
template <typename Item>
std::vector<Item> read_argument(const std::string& thread, uint64_t address, uint64_t count) {
  std::vector<Item> items(count);
  const Fd memory(::open((thread + "/mem").c_str(), O_RDONLY | O_CLOEXEC));
  const ssize_t size =
      ::pread(memory.get(), items.data(), count * sizeof(Item), static_cast<off_t>(address));
  items.resize(std::max<ssize_t>(size, 0) / sizeof(Item));
  return items;
}

}  // namespace hvd
