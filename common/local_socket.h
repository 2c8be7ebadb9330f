// Unix sockets with abstract names, which need no directory and leave nothing behind. Any user of
// the machine can connect to one, so each end has to check peer_user().
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "common/fd.h"

namespace hvd {

// Both give a non-blocking socket, or none with the cause in errno.
Fd listen_locally(const std::string& name);
Fd connect_locally(const std::string& name);

std::optional<uid_t> peer_user(int socket);
// The process that connected, listened or made the pair.
std::optional<pid_t> peer_process(int socket);

}  // namespace hvd
