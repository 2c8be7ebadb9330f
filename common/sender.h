// Writes to a pipe or a socket with backpressure, without blocking the event loop.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

#include "common/event_loop.h"

namespace hvd {

// `done` runs once all is written. If the reader goes away, or `to` does, it never runs.
inline void send_all(Watched& to, std::string bytes, Callback done) {
  const ssize_t written = ::write(to.get(), bytes.data(), bytes.size());
  if (written < 0 && errno != EAGAIN) return;
  if (written > 0) bytes.erase(0, written);
  if (bytes.empty()) return done();
  to.when_writable(
      [&to, bytes = std::move(bytes), done = std::move(done)] { send_all(to, bytes, done); });
}

}  // namespace hvd
