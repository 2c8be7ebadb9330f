#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "runtime/base/descriptor.h"

namespace hvd {

// The thread that listens while all others compute or sleep: for new connections, for peers'
// notices and deaths, and for the agent. It has no timers, so it uses no CPU while nothing happens.
class Reactor {
 public:
  Reactor();
  ~Reactor();

  // `on_readable` runs on the reactor's thread, holding its lock, and must not block or throw. It
  // may be called when there is nothing to read.
  void watch(int fd, std::function<void()> on_readable);
  // When this returns, the handler is not running on another thread and will not run again.
  void unwatch(int fd);

  // Excludes all handlers, which is how their state is shared with other threads.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

 private:
  void run();

  Descriptor epoll_;
  EventFd stop_;
  std::recursive_mutex mutex_;
  std::unordered_map<int, std::shared_ptr<std::function<void()>>> handlers_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace hvd
