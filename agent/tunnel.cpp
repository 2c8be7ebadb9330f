#include "agent/tunnel.h"

#include <poll.h>

#include <cstdlib>
#include <cstring>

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

// Some text, with room for one descriptor beside it.
struct Parcel {
  explicit Parcel(size_t size) : text(size, '\0') {}
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;

  std::string text;
  iovec data{text.data(), text.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

void await(int fd, short events) {
  pollfd event{fd, events, 0};
  while (::poll(&event, 1, -1) < 0 && errno == EINTR) {
  }
}

void hand_over(Fd call) {
  Parcel parcel(1);
  const int fd = call.get();
  cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  ::sendmsg(STDIN_FILENO, &parcel.header, MSG_NOSIGNAL);
}

// Text without a descriptor says why there is none.
Fd take_over(int driver) {
  Parcel parcel(4096);
  await(driver, POLLIN);
  const ssize_t size = ::recvmsg(driver, &parcel.header, MSG_CMSG_CLOEXEC);
  if (size <= 0) fail(ErrorKind::system, "the driver has stopped");
  const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  if (rights == nullptr) fail(ErrorKind::system, parcel.text.substr(0, size));
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return Fd(fd);
}

// At the end of the input, the relay sends what it holds and hangs up, which ends the output too.
[[noreturn]] void join_standard_streams(const Fd& call) {
  make_thread([socket = call.get()] {
    copy_until_closed(STDIN_FILENO, socket);
    ::shutdown(socket, SHUT_WR);
  }).detach();
  copy_until_closed(call.get(), STDOUT_FILENO);
  std::_Exit(0);
}

[[noreturn]] void listen(const std::string& scope) {
  // Each handover gets a thread, because a slow driver must not hold up the TLS relay's.
  const auto on_call = [](Fd call) {
    try {
      make_thread([call = std::move(call)]() mutable { hand_over(std::move(call)); }).detach();
    } catch (const LimitReached& error) {
      write_all(STDERR_FILENO, cat(error.what(), '\n'));  // Only this client is turned away.
    }
  };
  const ReverseListener listener(open_tcp_listener(scope == "loopback", 0, 0), on_call);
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
  join_standard_streams(take_over(driver.get()));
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
