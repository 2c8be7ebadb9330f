// Non-blocking stream sockets.
#pragma once

#include <sys/uio.h>

#include <span>
#include <string>
#include <string_view>

#include "runtime/base/clock.h"

#include "runtime/base/descriptor.h"

namespace hvd {

// Connects to a name of common/local_socket.h, and waits while its backlog is full.
Descriptor connect_unix(const std::string& name);

// The bytes moved, which are none if the socket would block. `error` is set when the connection is
// over, to kClosed or an errno.
struct IoResult {
  static constexpr int kClosed = -1;
  size_t bytes = 0;
  int error = 0;
  [[nodiscard]] std::string problem() const;
};

IoResult send_some(const Descriptor& socket, std::span<const iovec> parts);
IoResult send_some(const Descriptor& socket, std::string_view bytes);
IoResult receive_some(const Descriptor& socket, std::span<const iovec> parts);
// Appends what has arrived, up to `max_bytes`.
IoResult receive_some(const Descriptor& socket, std::string& inbox, size_t max_bytes = 16384);

// These block.
void wait_for_socket(const Descriptor& socket, short events, const CancelCheck& check_cancel);
void send_all(const Descriptor& socket, std::string_view bytes, const CancelCheck& check_cancel);

}  // namespace hvd
