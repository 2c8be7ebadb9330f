// The two halves of starting an agent: the process that does it, and the wait for its greeting.
#pragma once

#include <csignal>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/event_loop.h"
#include "common/process.h"
#include "launcher/hosts/remote_command.h"

namespace hvd {

// A child of the launcher: a local agent, ssh or its substitute, srun, or a discovery script.
class ChildProcess {
 public:
  // Keeps the end of its standard error. It gets `last_signal` if it still runs when this is
  // destroyed.
  ChildProcess(EventLoop& loop, ProcessSpec process, std::function<void(ExitStatus)> on_exit,
               int last_signal = SIGTERM);
  ~ChildProcess();

  [[nodiscard]] bool running() const { return *running_; }
  const std::string& errors();

 private:
  void await_errors();

  pid_t pid_ = 0;
  int last_signal_;
  std::shared_ptr<bool> running_ = std::make_shared<bool>(true);
  Watched pipe_;
  std::string errors_;
};

struct Greeting {
  Fd socket;         // gRPC comes next on it.
  std::string host;  // Only from an agent that called back.
  std::optional<HostError> mismatch;
};

// Skips whatever a login script prints. If the socket closes first, it does nothing.
class GreetingReader {
 public:
  GreetingReader(EventLoop& loop, Fd socket, std::function<void(Greeting)> on_greeting);

 private:
  void read();

  Watched socket_;
  std::function<void(Greeting)> on_greeting_;
  std::string skipped_;
};

// The tries to reach one host, whatever the route.
struct HostAttempt {
  explicit HostAttempt(EventLoop& loop) : deadline(loop), pause(loop) {}

  // Stops all waiting.
  void settle() {
    settled = true;
    deadline.cancel();
    pause.cancel();
    reader.reset();
  }

  Timer deadline;
  Timer pause;
  std::unique_ptr<GreetingReader> reader;
  HostError obstacle;  // Of the last try.
  int tries = 0;
  bool settled = false;
};

}  // namespace hvd
