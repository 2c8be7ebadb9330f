#include "agent/process_tree.h"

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
