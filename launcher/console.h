// All of the launcher's writing goes through one thread, in order, so that a stalled reader or a
// slow disk cannot hold up the event loop.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace hvd::console {

// `done` runs on that thread, with 0 or the errno of a failed write.
void write(int fd, std::string bytes, std::function<void(int error)> done = {});

// The same for a file that is open only for this one write.
void append(std::string path, std::string bytes, std::function<void(int error)> done);

// Waits until everything is written, or for `limit`.
void flush(std::optional<std::chrono::seconds> limit);

// For the child of a fork that followed a flush: it has not inherited the thread.
void restart_after_fork();

}  // namespace hvd::console
