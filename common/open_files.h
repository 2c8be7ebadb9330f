// The limit on open files, for a process that has called become_supervisor().
#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <string>

#include "common/error.h"

namespace hvd {

inline uint64_t max_open_files() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

// Every launcher or agent has up to this many descriptors of its own.
inline constexpr uint64_t kBaseOpenFiles = 32;

inline bool open_files_fit(uint64_t count) {
  return count + kBaseOpenFiles <= max_open_files();
}

inline void need_open_files(uint64_t count, const std::string& purpose) {
  if (open_files_fit(count)) return;
  fail(ErrorKind::system, "hvdrun needs ", count + kBaseOpenFiles, " open files ", purpose,
       ", but the hard limit (ulimit -Hn) is ", max_open_files(),
       "; raise nofile in /etc/security/limits.conf, or LimitNOFILE for a service");
}

}  // namespace hvd
