// gRPC ignores a thread that fails to start, and later waits for it for ever.
#pragma once

#include <functional>

namespace hvd {

// Runs `set_up`, in which gRPC starts threads. Each is retried while a limit is in its way, and
// LimitReached is thrown if one never starts. gRPC is then of no more use to this process.
void with_grpc_threads(const std::function<void()>& set_up);

}  // namespace hvd
