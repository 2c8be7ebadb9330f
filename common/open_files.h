// The limit on open files, for a process that has called become_supervisor().
#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <string>

#include "common/error.h"

namespace hvd {

inline uint64_t most_open_files() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

// The few descriptors that any launcher or agent has.
inline constexpr uint64_t kOwnFiles = 32;

inline bool open_files_fit(uint64_t count) {
  return count + kOwnFiles <= most_open_files();
}

inline void need_open_files(uint64_t count, const std::string& purpose) {
  if (open_files_fit(count)) return;
  fail(ErrorKind::system, "hvdrun needs ", count + kOwnFiles, " open files ", purpose,
       ", but the hard limit (ulimit -Hn) is ", most_open_files(),
       "; raise nofile in /etc/security/limits.conf, or LimitNOFILE for a service");
}

}  // namespace hvd
