#include "runtime/base/reactor.h"

#include <sys/epoll.h>

#include "common/error.h"
#include "runtime/base/thread.h"

namespace hvd {

Reactor::Reactor() : epoll_(::epoll_create1(EPOLL_CLOEXEC), "create an epoll instance") {
  watch(stop_.get(), [this] { stopping_ = true; });
  thread_ = start_thread("hvd-listen", [this] { run(); });
}

Reactor::~Reactor() {
  stop_.signal();
  thread_.join();
}

void Reactor::watch(int fd, std::function<void()> on_readable) {
  const auto guard = lock();
  epoll_event event{EPOLLIN, {.fd = fd}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0)
    fail_errno("cannot watch a socket");
  handlers_[fd] = std::make_shared<std::function<void()>>(std::move(on_readable));
}

void Reactor::unwatch(int fd) {
  const auto guard = lock();
  if (handlers_.erase(fd) != 0) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Reactor::run() {
  while (!stopping_) {
    epoll_event events[64];
    const int count = ::epoll_wait(epoll_.get(), events, std::size(events), -1);
    const auto guard = lock();
    for (int i = 0; i < count; ++i) {
      const auto found = handlers_.find(events[i].data.fd);
      if (found == handlers_.end()) continue;
      const auto handler = found->second;  // The copy outlives a handler that unwatches itself.
      (*handler)();
    }
  }
}

}  // namespace hvd
