// What the launcher and an agent read before gRPC: the greeting, a ticket, and the messages of the
// program that starts agents. No address in an input is ever dialled.
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/io.h"
#include "common/strings.h"
#include "launcher/hosts/agent_starter.h"
#include "proto/greeting.h"
#include "rpc/reverse_connection.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {
namespace {

struct Heard {
  std::string host;
  bool mismatch = false;
  std::string rest;  // What is left for gRPC.

  bool operator==(const Heard&) const = default;
};

std::optional<Heard> hear(std::string_view bytes, size_t write_size) {
  static auto* const loop = new EventLoop;
  auto [ours, theirs] = make_socket_pair();
  const Fd watcher(::dup(ours.get()));
  const auto is_drained = [&] {
    int unread = 0;
    return ::ioctl(watcher.get(), FIONREAD, &unread) == 0 && unread == 0;
  };
  std::optional<Heard> heard;
  const GreetingReader reader(*loop, std::move(ours), [&](const Greeting& greeting) {
    heard = {greeting.host, greeting.mismatch.has_value(),
             read_some(greeting.socket.get()).value_or("")};
  });
  for (size_t at = 0; at < bytes.size(); at += write_size) {
    write_all(theirs.get(), bytes.substr(at, write_size));
    loop->run_until([&] { return heard || is_drained(); });
    if (!heard) continue;
    heard->rest += bytes.substr(std::min(bytes.size(), at + write_size));
    break;
  }
  return heard;
}

void greeting(const std::string& bytes) {
  const std::optional<Heard> heard = hear(bytes, bytes.size());
  const size_t end = bytes.find('\n', bytes.find(kGreeting));
  require(heard.has_value() == (end != std::string::npos), "a greeting is missed or made up");
  require(hear(bytes, 13) == heard, "the greeting depends on how it arrives");
  if (!heard) fail(ErrorKind::system, "there is no greeting");
  require(heard->rest == bytes.substr(end + 1), "bytes of gRPC are lost");
}

void ticket(const std::string& word) {
  const Ticket read = Ticket::parse(word);
  require(read.port != 0 && !read.addresses.empty(), "a ticket leads nowhere");
  require(word.starts_with(read.secret + ',') && word.ends_with(',' + join(read.addresses, ",")),
          "a ticket has changed");
}

// Whatever a starter prints, the launcher must go on to report it.
void errors(const std::string& text) {
  for (const auto& [name, status] : surely("srun's lines", [&] { return srun_exits(text); })) {
    require(!name.empty() && status.signal == 0, "a task has ended nowhere");
  }
  for (const Via via : {Via::ssh, Via::command, Via::srun}) {
    const HostError error =
        surely("the diagnosis", [&] { return diagnose({.via = via}, "starter", {255}, text); });
    require(!error.text.empty(), "a failure has no description");
  }
}

}  // namespace

Forms forms() {
  return {{"greeting", greeting}, {"ticket", ticket}, {"errors", errors}};
}

}  // namespace hvd::fuzz
