// What /proc shows of a worker's processes. Any of them may end at any moment.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace hvd {

// Returns the numbers that name a folder's entries, as in /proc/PID/task.
std::vector<int> numbered_entries(const std::string& directory);

// Returns parents before their children, and without `ancestor` itself.
std::vector<pid_t> descendants_of(pid_t ancestor);

struct ProcessUsage {
  double cpu_seconds = 0;  // With that of the children that it has waited for.
  uint64_t resident_bytes = 0;
};
ProcessUsage usage_of(pid_t process);

// The status file of a process or a thread.
class TaskStatus {
 public:
  explicit TaskStatus(pid_t process, pid_t thread);

  [[nodiscard]] bool exists() const { return !text_.empty(); }
  [[nodiscard]] bool is_stopped() const;
  [[nodiscard]] bool is_uninterruptible() const { return field("State").starts_with('D'); }
  // Whether the signal would run a handler in this thread now.
  [[nodiscard]] bool handles(int signal) const;

 private:
  [[nodiscard]] std::string field(std::string_view key) const;

  std::string text_;
};

}  // namespace hvd
