#include "agent/tunnel.h"

#include <poll.h>

#include <cstdlib>

#include "agent/agent.h"
#include "common/error.h"
#include "common/io.h"
#include "common/local_socket.h"
#include "common/process.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "common/tcp.h"
#include "rpc/reverse_connection.h"

namespace hvd {
namespace {

void await(int fd, short events) {
  pollfd event{fd, events, 0};
  while (::poll(&event, 1, -1) < 0 && errno == EINTR) {
  }
}

void send_connection(Fd connection) {
  const int fd = connection.get();
  send_descriptors(STDIN_FILENO, {&fd, 1});
}

// Text without a descriptor says why there is none.
Fd receive_connection(int driver) {
  await(driver, POLLIN);
  DescriptorMessage message = receive_descriptors(driver, 1, 4096);
  if (message.text.empty()) fail(ErrorKind::system, "the driver has stopped");
  if (message.descriptors.empty()) fail(ErrorKind::system, message.text);
  return std::move(message.descriptors[0]);
}

// At the end of the input, the relay sends what it holds and hangs up, which ends the output too.
[[noreturn]] void join_standard_streams(const Fd& connection) {
  make_thread([socket = connection.get()] {
    copy_until_closed(STDIN_FILENO, socket);
    ::shutdown(socket, SHUT_WR);
  }).detach();
  copy_until_closed(connection.get(), STDOUT_FILENO);
  std::_Exit(0);
}

[[noreturn]] void listen(const std::string& scope) {
  // Each connection gets a thread, because a slow driver must not hold up the TLS relay's.
  const auto on_connection = [](Fd connection) {
    try {
      make_thread([connection = std::move(connection)]() mutable {
        send_connection(std::move(connection));
      }).detach();
    } catch (const LimitReached& error) {
      write_all(STDERR_FILENO, cat(error.what(), '\n'));  // Only this client is turned away.
    }
  };
  const ReverseListener listener(open_tcp_listener(scope == "loopback", 0, 0), on_connection);
  write_all(STDIN_FILENO, listener.ticket({}));
  await(STDIN_FILENO, POLLIN);
  std::_Exit(0);
}

[[noreturn]] void call(const std::string& ticket) {
  // However the task or actor ends, the launcher has to lose the agent that it started.
  make_thread([] {
    await(STDERR_FILENO, 0);
    std::_Exit(1);
  }).detach();
  join_standard_streams(connect_back(ticket));
}

[[noreturn]] void reach(std::vector<std::string> words) {
  words.resize(2);
  const Fd driver = connect_locally(words[0]);
  if (!driver || peer_user(driver.get()) != ::geteuid()) {
    fail(ErrorKind::system, "the driver has stopped");
  }
  write_all(driver.get(), words[1] + '\n');
  join_standard_streams(receive_connection(driver.get()));
}

}  // namespace

void run_tunnel_command(std::string_view argument) {
  const auto parameter = [] { return value_of(current_environment(), "HVDRUN_TUNNEL"); };
  try {
    if (argument == "--internal-tunnel-listen") listen(parameter());
    if (argument == "--internal-tunnel-call") call(parameter());
    if (argument == "--internal-tunnel-reach") reach(split_words(parameter()));
  } catch (const Error& error) {
    // The message has no prefix, because its reader quotes it in a message of its own.
    write_all(STDERR_FILENO, cat(error.what(), '\n'));
    std::_Exit(1);
  }
}

}  // namespace hvd
