// Non-blocking stream sockets.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/address.h"
#include "runtime/base/cancel_check.h"
#include "runtime/base/clock.h"
#include "runtime/base/descriptor.h"

namespace hvd {

// Unix sockets live in the abstract namespace, so a crash leaves no file behind.
Descriptor listen_unix(const std::string& name);
Descriptor connect_unix(const std::string& name);
bool peer_is_same_user(const Descriptor& unix_socket);

// Listens on the first free port of the range, or on any port if `first_port` is 0.
Descriptor listen_tcp(bool loopback_only, int first_port, int last_port);
uint16_t local_port(const Descriptor& socket);
// The socket becomes writable when the attempt ends. Throws if it ends at once, badly.
Descriptor start_connecting(const IpAddress& address, uint16_t port);
// No delay, and probes that break an idle connection once its peer is silent for `timeout`.
void tune_tcp(const Descriptor& socket, Duration timeout);
// From now on poll() calls the socket readable only once up to this much has arrived.
void set_receive_low_water(const Descriptor& socket, size_t bytes);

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
// Appends what has arrived, up to `most` bytes.
IoResult receive_some(const Descriptor& socket, std::string& inbox, size_t max_bytes = 16384);

// These block.
void wait_for_socket(const Descriptor& socket, short events, const CancelCheck& check_cancel);
void send_all(const Descriptor& socket, std::string_view bytes, const CancelCheck& check_cancel);

// False, with the cause in errno, if they were not sent.
bool send_descriptors(const Descriptor& unix_socket, std::span<const int> descriptors);
// Nothing if no message is there, and fewer than `count` if this process has too many open.
std::optional<std::vector<Descriptor>> receive_descriptors(const Descriptor& unix_socket,
                                                           size_t count, int flags = 0);

}  // namespace hvd
