#include "agent/process_tree.h"

#include <unistd.h>

#include <filesystem>

#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {

std::vector<int> numbered_entries(const std::string& directory) {
  std::vector<int> numbers;
  std::error_code gone;
  for (std::filesystem::directory_iterator next(directory, gone), end; next != end;
       next.increment(gone)) {
    if (const auto number = parse_integer(next->path().filename().native())) {
      numbers.push_back(static_cast<int>(*number));
    }
  }
  return numbers;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::vector<pid_t> found{ancestor};
  for (size_t next = 0; next < found.size(); ++next) {
    const std::string tasks = cat("/proc/", found[next], "/task/");
    for (const int thread : numbered_entries(tasks)) {
      for (const std::string& child :
           split_words(text_if_readable(cat(tasks, thread, "/children")))) {
        found.push_back(static_cast<pid_t>(parse_integer(child).value_or(0)));
      }
    }
  }
  return {found.begin() + 1, found.end()};
}

ProcessUsage usage_of(pid_t process) {
  // The name before the other fields may have any character. The numbers are those of proc(5).
  const std::string stat = text_if_readable(cat("/proc/", process, "/stat"));
  const std::vector<std::string> fields = split_words(stat.substr(stat.rfind(')') + 1));
  const auto field = [&](size_t number) {
    return number - 3 < fields.size() ? parse_integer(fields[number - 3]).value_or(0) : 0;
  };
  return {static_cast<double>(field(14) + field(15) + field(16) + field(17)) /
              static_cast<double>(::sysconf(_SC_CLK_TCK)),
          static_cast<uint64_t>(field(24) * ::sysconf(_SC_PAGESIZE))};
}

TaskStatus::TaskStatus(pid_t process, pid_t thread)
    : text_(text_if_readable(cat("/proc/", process, "/task/", thread, "/status"))) {}

bool TaskStatus::is_stopped() const {
  return lower_case(field("State")).starts_with('t');
}

bool TaskStatus::handles(int signal) const {
  const auto has = [&](const char* mask) {
    return (std::strtoull(field(mask).c_str(), nullptr, 16) >> (signal - 1) & 1) != 0;
  };
  return has("SigCgt") && !has("SigBlk") && !is_stopped() && !is_uninterruptible();
}

std::string TaskStatus::field(std::string_view key) const {
  const size_t line = text_.find(cat('\n', key, ':'));
  if (line == std::string::npos) return {};
  const size_t begin = line + key.size() + 2;
  return std::string(trim(text_.substr(begin, text_.find('\n', begin) - begin)));
}

}  // namespace hvd
