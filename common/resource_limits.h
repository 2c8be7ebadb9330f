// Retries and error messages for a limit that keeps a process or a thread from starting. They are
// all in this header, because TensorFlow's bridge links none of our libraries.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "common/error.h"

namespace hvd {

// The same call may succeed once other processes or threads have ended.
struct LimitReached : Error {
  explicit LimitReached(const std::string& message) : Error(ErrorKind::system, message) {}
};

inline constexpr std::chrono::duration<double> kLimitRetryTimeout{3};
inline constexpr std::chrono::milliseconds kLimitRetryInterval{20};

// Returns "ulimit -v is 1000", or "" if there is no such limit. `unit` is that of bash's option.
inline std::string ulimit_text(int resource, char option, rlim_t unit) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  return cat("ulimit -", option, " is ", limit.rlim_cur / unit);
}

inline std::string memory_limit_text() {
  const std::string limit = ulimit_text(RLIMIT_AS, 'v', 1024);
  return limit.empty() ? "memory has run out" : cat("the address space is used up (", limit, ')');
}

inline std::string process_limit_text() {
  const std::string limit = ulimit_text(RLIMIT_NPROC, 'u', 1);
  return cat("the limit on processes and threads is reached (", limit, limit.empty() ? "" : "; ",
             "a container, service or job may have a lower one in its cgroup's pids.max)");
}

inline size_t default_stack_size() {
  pthread_attr_t defaults;
  size_t size = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &size);
  ::pthread_attr_destroy(&defaults);
  return size;
}

// A thread needs some address space beyond its stack, and Abseil aborts if it gets none.
inline bool has_room_for_thread() {
  const size_t size = default_stack_size() + (size_t{1} << 20);
  void* room = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && ::munmap(room, size) == 0;
}

// pthread_create gives the same error for a stack that does not fit as for too many threads.
inline std::string thread_limit_text() {
  if (has_room_for_thread()) return process_limit_text();
  return cat("its stack of ", default_stack_size() >> 10,
             " KiB does not fit: ", memory_limit_text());
}

// Returns the text of an errno, followed for EFBIG by the limit on the size of files.
inline std::string write_error_text(int code) {
  const std::string limit = code == EFBIG ? ulimit_text(RLIMIT_FSIZE, 'f', 1024) : "";
  return limit.empty() ? errno_text(code) : cat(errno_text(code), " (", limit, ')');
}

// Repeats `attempt` while it throws LimitReached, which is rethrown after `timeout`.
template <typename Attempt>
auto retry_at_limit(const Attempt& attempt,
                    std::chrono::duration<double> timeout = kLimitRetryTimeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (;; std::this_thread::sleep_for(kLimitRetryInterval)) {
    try {
      return attempt();
    } catch (const LimitReached&) {
      if (std::chrono::steady_clock::now() >= deadline) throw;
    }
  }
}

// Throws LimitReached if the thread cannot start within `timeout`.
template <typename Body>
std::thread make_thread(Body body, std::chrono::duration<double> timeout = kLimitRetryTimeout) {
  // A std::thread that fails to start has still consumed its function.
  const auto shared = std::make_shared<Body>(std::move(body));
  const auto attempt = [&shared] {
    try {
      return std::thread([shared] { (*shared)(); });
    } catch (const std::system_error&) {
      throw LimitReached("cannot start a thread: " + thread_limit_text());
    }
  };
  return retry_at_limit(attempt, timeout);
}

}  // namespace hvd
