// Connecting, and listening within a user's limits: --network-interfaces and --port-range.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/address.h"
#include "common/fd.h"

namespace hvd {

// Returns whether any interface name or CIDR in `patterns` matches `own`. An empty list allows all.
bool is_allowed(const std::vector<std::string>& patterns, const InterfaceAddress& own);

// Returns a non-blocking socket, or none with the cause in errno. "::" serves both families.
Fd try_to_listen(const IpAddress& address, int port);

// Returns a non-blocking socket on the range's first free port, or on any if `first_port` is 0.
Fd open_tcp_listener(bool loopback_only, int first_port, int last_port);

uint16_t bound_port(int socket);

// Returns a non-blocking socket that becomes writable when the attempt ends. Throws if the attempt
// fails at once.
Fd start_connecting(const IpAddress& address, uint16_t port);

}  // namespace hvd
