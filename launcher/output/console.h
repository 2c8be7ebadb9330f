// The launcher writes to its own two streams through one thread, in order, so that a stalled reader
// or a slow disk cannot hold up the event loop.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace hvd::console {

// Until this is called, each caller does its own writing, so a limit on threads can be reported.
void start();

// `done` runs on any thread, with 0 or the errno of a failed write.
void write(int fd, std::string bytes, std::function<void(int error)> done = {});

// Waits until everything is written, or for `timeout`.
void flush(std::optional<std::chrono::seconds> timeout);

}  // namespace hvd::console
