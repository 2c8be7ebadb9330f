// Finds out through /proc whether a process is blocked on a pipe, which its writer cannot see.
#pragma once

#include <sys/types.h>

namespace hvd {

// Returns whether a descendant of `ancestor` is in read, select, poll or epoll for the pipe of
// which `pipe` is an end. It also returns true where the kernel denies us the information.
bool may_wait_to_read(pid_t ancestor, int pipe);

}  // namespace hvd
