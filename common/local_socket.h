// Unix sockets with abstract names, which need no directory and leave nothing behind. Any user of
// the machine can connect to one, so each end has to check peer_user().
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/fd.h"

namespace hvd {

// Both give a non-blocking socket, or none with the cause in errno.
Fd listen_locally(const std::string& name);
Fd connect_locally(const std::string& name);

std::optional<uid_t> peer_user(int socket);
// The process that connected, listened or made the pair.
std::optional<pid_t> peer_process(int socket);

// Sends the descriptors with one byte. Returns false with the cause in errno.
bool send_descriptors(int socket, std::span<const int> descriptors);

struct DescriptorMessage {
  std::string text;             // Empty if no message was there.
  std::vector<Fd> descriptors;  // Fewer than were sent if this process has too many open.
};
DescriptorMessage receive_descriptors(int socket, size_t max_count, size_t max_text, int flags = 0);

}  // namespace hvd
