// The pipe that is a worker's standard input. It tells how much the worker has really read, so that
// the launcher takes no more than that from its own input.
#pragma once

#include <functional>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class InputPipe {
 public:
  // `on_taken` gets the size of each chunk once it is read, or at close() the part that was.
  InputPipe(EventLoop& loop, Fd writing_end, std::function<void(size_t)> on_taken);

  // Takes one chunk at a time. An empty one ends the input.
  void feed(std::string chunk);
  // Calls back once a descendant of `ancestor` waits for input, or if that cannot be found out.
  void when_awaited(pid_t ancestor, Callback callback);
  void close();

 private:
  void write_more();
  [[nodiscard]] size_t unread() const;

  Watched pipe_;
  Timer timer_;
  std::function<void(size_t)> on_taken_;
  std::string chunk_;
  size_t written_ = 0;  // The bytes of the chunk that are written.
};

}  // namespace hvd
