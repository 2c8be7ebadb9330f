// simulated_agents SOCKET
//
// Plays the agent of every host whose simulated_ssh calls at the abstract name SOCKET. When its
// standard input ends, it prints how many commands they have had, and of how many bytes.
#include <sys/socket.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>

#include "common/error.h"
#include "common/io.h"
#include "common/local_socket.h"
#include "proto/greeting.h"
#include "tests/system/scale/simulated_host.h"

namespace hvd {
namespace {

Fd receive_descriptor(int socket) {
  int fd = -1;
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char room[CMSG_SPACE(sizeof fd)]{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
  const cmsghdr* rights = ::recvmsg(socket, &message, 0) == 1 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (rights == nullptr) fail(ErrorKind::system, "a simulated ssh has passed no socket");
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return Fd(fd);
}

class Simulator {
 public:
  explicit Simulator(const std::string& name) : input_(loop_, Fd(STDIN_FILENO)) {
    Fd socket = listen_locally(name);
    if (!socket) fail_errno("cannot listen at ", name);
    listener_ = Watched(loop_, std::move(socket));
  }

  // gRPC's threads use the links until the process exits.
  [[noreturn]] void run() {
    bool ended = false;
    input_.when_readable([&ended] { ended = true; });
    accept();
    write_all(STDOUT_FILENO, "listening\n");
    loop_.run_until([&ended] { return ended; });
    write_all(STDOUT_FILENO, cat(shared_.commands, ' ', shared_.bytes, '\n'));
    std::_Exit(0);
  }

 private:
  void accept() {
    while (const Fd caller{::accept(listener_.get(), nullptr, nullptr)}) {
      if (peer_user(caller.get()) != ::geteuid()) continue;
      Fd socket = receive_descriptor(caller.get());
      write_all(socket.get(), cat(kGreeting, ' ', kProtocolVersion, ' ', HVDRUN_VERSION, '\n'));
      hosts_.emplace_back(loop_, std::move(socket), shared_);
    }
    listener_.when_readable([this] { accept(); });
  }

  EventLoop loop_;
  Watched input_;
  Watched listener_;
  SimulatedHost::Shared shared_;
  std::list<SimulatedHost> hosts_;
};

}  // namespace
}  // namespace hvd

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    hvd::become_supervisor();
    (new hvd::Simulator(argv[1]))->run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "simulated_agents: %s\n", error.what());
    std::_Exit(1);
  }
}
