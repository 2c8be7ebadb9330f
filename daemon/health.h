// gRPC's health service. Like a job, each connection to it gets a process of its own, so that the
// standing agent itself never starts gRPC's threads or parses what a client sends.
#pragma once

namespace hvd {

// The argument of that process. Its standard input is the connection. It answers SERVING until
// its standard output, a socket, is hung up.
inline constexpr const char* kHealthArgument = "--internal-health";

[[noreturn]] void serve_health();

}  // namespace hvd
