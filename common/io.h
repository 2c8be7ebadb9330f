// Pipes, socket pairs, and whole reads and writes. Every descriptor made here closes on exec.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/fd.h"

namespace hvd {

// Returns the reading end, then the writing end.
std::pair<Fd, Fd> make_pipe();
std::pair<Fd, Fd> make_socket_pair(int type = SOCK_STREAM);
Fd open_file(const std::string& path, int flags, int mode = 0666);
void set_non_blocking(int fd);

// Blocks until all is written, even on a non-blocking descriptor. False leaves the cause in errno.
bool write_all(int fd, std::string_view bytes);

// Reads once. Returns "" at the end of the stream or on an error, and nullopt for EAGAIN.
std::optional<std::string> read_some(int fd, size_t max_bytes = size_t{64} << 10);

// Reads a blocking descriptor to its end, or until it has `max_bytes`.
std::string read_up_to(int fd, size_t max_bytes);

// Returns "" if the file cannot be read, which suits files that may vanish, as in /proc.
std::string text_if_readable(const std::string& path);

// Makes a memfd that only this user can open. It has no name, so nothing is left behind.
Fd private_memory_file(const char* label);
// Returns the path by which another process of this user opens one of our descriptors.
std::string path_for_others(int fd);

}  // namespace hvd
