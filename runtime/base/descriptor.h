#pragma once

#include <sys/eventfd.h>

#include "common/fd.h"

namespace hvd {

// A file descriptor that a forked child does not keep. Peers learn of a rank's death when its
// sockets close, which a data loader's worker processes would otherwise prevent. The child never
// destroys its parent's runtime, so nothing is closed twice.
class Descriptor {
 public:
  Descriptor() = default;
  // Takes a system call's result; if that is negative, throws with errno and `action`.
  Descriptor(int fd, const char* action);
  Descriptor(Fd fd, const char* action) : Descriptor(fd.release(), action) {}
  Descriptor(Descriptor&&) noexcept = default;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }
  void close() noexcept;

 private:
  Fd fd_;
};

// An eventfd: readable from signal() until clear().
class EventFd {
 public:
  EventFd() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd") {}
  explicit EventFd(Descriptor received) : fd_(std::move(received)) {}

  [[nodiscard]] int get() const { return fd_.get(); }
  void signal() const { ::eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    ::eventfd_read(fd_.get(), &count);
  }

 private:
  Descriptor fd_;
};

}  // namespace hvd
