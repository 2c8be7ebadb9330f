// GCC 12's ThreadSanitizer misses a lock that this function takes, as std::timed_mutex does.
#include <pthread.h>

#include <cstdint>
#include <ctime>

namespace {

constexpr int64_t kSecond = 1'000'000'000;

int64_t nanoseconds(const timespec& time) {
  return time.tv_sec * kSecond + time.tv_nsec;
}

int64_t now(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return nanoseconds(time);
}

}  // namespace

extern "C" int pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t clockid,
                                       const timespec* abstime) noexcept {
  const int64_t end = now(CLOCK_REALTIME) + nanoseconds(*abstime) - now(clockid);
  const timespec deadline{.tv_sec = end / kSecond, .tv_nsec = end % kSecond};
  return ::pthread_mutex_timedlock(mutex, &deadline);
}
