#include "agent/pipe_readers.h"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <vector>

#include "agent/blocked_call.h"
#include "agent/process_tree.h"
#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

// No program that reads a prompt's answer waits on more descriptors than this.
constexpr uint64_t kMaxDescriptors = 256;

// One thread, by its directory in /proc.
class Thread {
 public:
  Thread(std::string directory, const struct stat& pipe)
      : directory_(std::move(directory)), pipe_(pipe) {}

  [[nodiscard]] bool may_wait() const {
    const std::optional<BlockedCall> call = blocked_call(directory_);
    if (!call) return is_pipe(STDIN_FILENO) || is_hidden();
    const auto [number, first, second] = *call;
    switch (number) {
      case SYS_read:
      case SYS_readv:
      case SYS_splice:
        return is_pipe(first);
#ifdef SYS_select
      case SYS_select:
#endif
      case SYS_pselect6:
        return selects(first, second);
#ifdef SYS_poll
      case SYS_poll:
#endif
      case SYS_ppoll:
        return polls(first, second);
#ifdef SYS_epoll_wait
      case SYS_epoll_wait:
#endif
      case SYS_epoll_pwait:
        return epolls(first);
      default:
        return false;
    }
  }

 private:
  [[nodiscard]] bool is_pipe(uint64_t fd) const {
    struct stat file{};
    return ::stat(cat(directory_, "/fd/", fd).c_str(), &file) == 0 && file.st_ino == pipe_.st_ino &&
           file.st_dev == pipe_.st_dev;
  }

  // The descriptors of a set-user-id program are hidden. So are a zombie's, but it reads nothing.
  [[nodiscard]] bool is_hidden() const {
    return ::access((directory_ + "/fd").c_str(), R_OK) != 0 && errno == EACCES &&
           !contains(text_if_readable(directory_ + "/status"), "(zombie)");
  }

  [[nodiscard]] bool selects(uint64_t count, uint64_t address) const {
    count = std::min(count, kMaxDescriptors);
    const auto words = read_argument<uint64_t>(directory_, address, (count + 63) / 64);
    for (uint64_t fd = 0; fd < count && fd / 64 < words.size(); ++fd) {
      if ((words[fd / 64] >> fd % 64 & 1) != 0 && is_pipe(fd)) return true;
    }
    return false;
  }

  [[nodiscard]] bool polls(uint64_t address, uint64_t count) const {
    return std::ranges::any_of(
        read_argument<pollfd>(directory_, address, std::min(count, kMaxDescriptors)),
        [this](const pollfd& entry) { return (entry.events & POLLIN) != 0 && is_pipe(entry.fd); });
  }

  [[nodiscard]] bool epolls(uint64_t fd) const {
    const auto words = split_words(text_if_readable(cat(directory_, "/fdinfo/", fd)));
    for (size_t i = 1; i < words.size(); ++i) {
      if (words[i - 1] == "tfd:" && is_pipe(parse_integer(words[i]).value_or(-1))) return true;
    }
    return false;
  }

  std::string directory_;
  const struct stat& pipe_;
};

}  // namespace

bool may_wait_to_read(pid_t ancestor, int pipe) {
  struct stat info{};
  if (::fstat(pipe, &info) != 0 || ::access("/proc/thread-self/children", R_OK) != 0) return true;
  for (const pid_t process : descendants_of(ancestor)) {
    const std::string tasks = cat("/proc/", process, "/task/");
    for (const int thread : numbered_entries(tasks)) {
      if (Thread(cat(tasks, thread), info).may_wait()) return true;
    }
  }
  return false;
}

}  // namespace hvd
