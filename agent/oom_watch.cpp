#include "agent/oom_watch.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/io.h"
#include "common/strings.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kPollPeriod{30};

// Returns the file of our own cgroup or, where that is hidden or has none, of its nearest ancestor.
std::string counter_file() {
  for (const std::string& line : split(text_if_readable("/proc/self/cgroup"), '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    const char* name = fields[1].empty() ? "memory.events" : "memory.oom_control";
    for (std::filesystem::path group = fields[2];; group = group.parent_path()) {
      const std::string file =
          std::filesystem::path("/sys/fs/cgroup") / fields[1] / group.relative_path() / name;
      if (::access(file.c_str(), R_OK) == 0) return file;
      if (!group.has_relative_path()) break;
    }
  }
  return "/proc/vmstat";
}

}  // namespace

OomWatch::OomWatch(EventLoop& loop) : path_(counter_file()), timer_(loop) {
  poll_count();
  older_ = newer_;
}

int64_t OomWatch::count() const {
  const std::vector<std::string> words = split_words(text_if_readable(path_));
  const auto key = std::ranges::find(words, "oom_kill");
  return words.end() - key > 1 ? parse_integer(key[1]).value_or(0) : 0;
}

void OomWatch::poll_count() {
  older_ = std::exchange(newer_, count());
  timer_.start(kPollPeriod, [this] { poll_count(); });
}

}  // namespace hvd
