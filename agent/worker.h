// One worker as its agent sees it: its keeper, and what it writes.
#pragma once

#include <array>
#include <functional>

#include "common/event_loop.h"
#include "common/process.h"
#include "proto/link.h"

namespace hvd {

class Worker {
 public:
  struct Handlers {
    std::function<void(ExitStatus)> on_exit;
    Callback on_done;  // done() has come to hold.
  };

  // Starts the process. `call_result` is a file to send once it has exited, if there is one.
  // Without `takes_input`, its standard input is /dev/null.
  Worker(EventLoop& loop, LauncherLink& link, int id, ProcessSpec process, Fd call_result,
         bool takes_input, Handlers handlers);

  void signal(int number);
  // Empty `bytes` end the input. `done` does not run if the worker has closed it.
  void feed(const std::string& bytes, Callback done);
  // Has the keeper end whatever is left of the worker's tree.
  void release();
  // Reading stops while the link has a backlog, which blocks the worker's writes. This resumes it.
  void resume_output();

  [[nodiscard]] bool tree_gone() const { return !keeper_; }
  // The tree is gone, and all that it wrote is with the link.
  [[nodiscard]] bool done() const;

 private:
  struct Pipe {
    Watched fd;
    bool awaited = false;
  };

  void read_keeper();
  void report_exit(ExitStatus status);
  void forward(pb::Output::Kind kind);
  void forward_call_result();
  void send(pb::Output::Kind kind, std::string data);

  LauncherLink& link_;
  int id_;
  Handlers handlers_;
  pid_t keeper_pid_ = 0;
  Watched keeper_;
  Watched input_;
  std::array<Pipe, 2> pipes_;  // Indexed by pb::Output::Kind.
  Fd call_result_;
  bool exited_ = false;
};

}  // namespace hvd
