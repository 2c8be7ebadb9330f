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

// Throws unless `count` descriptors fit beside the few that any launcher or agent has.
inline void need_open_files(uint64_t count, const std::string& purpose) {
  constexpr uint64_t kOwn = 32;
  if (count + kOwn <= most_open_files()) return;
  fail(ErrorKind::system, "hvdrun needs ", count + kOwn, " open files ", purpose,
       ", but the hard limit (ulimit -Hn) is ", most_open_files(),
       "; raise nofile in /etc/security/limits.conf, or LimitNOFILE for a service");
}

}  // namespace hvd
