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

// Writes text that may end within a line. Any write() of other bytes ends that line first.
void write_prompt(int fd, std::string bytes);
bool is_prompt_open();
// The terminal has ended the prompt's line, with the echo of what was typed.
void note_echo();
// Ends that line, for a caller that is about to write by itself.
void close_prompt();

// Waits until everything is written, or for `timeout`.
void flush(std::optional<std::chrono::seconds> timeout);

}  // namespace hvd::console
