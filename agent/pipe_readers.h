// Finds out through /proc whether a process is blocked on a pipe, which its writer cannot see.
#pragma once

#include <sys/types.h>

namespace hvd {

// Whether a descendant of `ancestor` is in read, select, poll or epoll for the pipe of which `pipe`
// is an end. It is also true where the kernel does not let us look.
bool may_wait_to_read(pid_t ancestor, int pipe);

}  // namespace hvd
