#include "daemon/health.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <poll.h>

#include <cstdlib>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"

namespace hvd {

void serve_health() {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  if (!server) fail(ErrorKind::system, "cannot start gRPC's health service");
  // Nothing comes out of the queue, but waiting on it is what reads the connection.
  make_thread([&queue] {
    void* tag = nullptr;
    bool ok = false;
    while (queue->Next(&tag, &ok)) {
    }
  }).detach();

  pollfd hang_ups[2] = {{STDIN_FILENO, POLLRDHUP, 0}, {STDOUT_FILENO, POLLRDHUP, 0}};
  const auto poll_hang_ups = [&](int timeout) {
    ::poll(hang_ups, 2, timeout);
    if (hang_ups[0].revents != 0) std::_Exit(0);
    if (hang_ups[1].revents == 0) return;
    hang_ups[1].fd = -1;
    server->GetHealthCheckService()->SetServingStatus(false);
  };
  poll_hang_ups(0);
  set_non_blocking(STDIN_FILENO);
  grpc::AddInsecureChannelFromFd(server.get(), ::dup(STDIN_FILENO));
  for (;;) poll_hang_ups(-1);
}

}  // namespace hvd
