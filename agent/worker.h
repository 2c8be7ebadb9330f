// One worker as its agent sees it: its keeper, and what it writes.
#pragma once

#include <array>
#include <functional>

#include "agent/keeper.h"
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

  struct Plan {
    ProcessSpec process;
    Keepers::Files files;
    Fd call_result;            // A file to send once it has exited, if there is one.
    bool takes_input = false;  // Otherwise its standard input is /dev/null.
  };

  // Starts the process. This must live until the tree is gone.
  Worker(EventLoop& loop, LauncherLink& link, Keepers& keepers, int id, Plan plan,
         Handlers handlers);

  void signal(int number);
  // Empty `bytes` end the input. `done` does not run if the worker has closed it.
  void feed(const std::string& bytes, Callback done);
  // Has the keeper end whatever is left of the worker's tree.
  void release();
  // Reading stops while the link has a backlog, which blocks the worker's writes. This resumes it.
  void resume_output();

  [[nodiscard]] pid_t keeper() const { return keeper_; }
  [[nodiscard]] bool tree_gone() const { return keeper_ == 0; }
  // The tree is gone, and all that it wrote is with the link.
  [[nodiscard]] bool done() const;

 private:
  struct Pipe {
    Watched fd;
    bool awaited = false;
  };

  void lose_keeper(ExitStatus status);
  void report_exit(ExitStatus status);
  void forward(pb::Output::Kind kind);
  void forward_call_result();
  void send(pb::Output::Kind kind, std::string data);

  LauncherLink& link_;
  int id_;
  Handlers handlers_;
  pid_t keeper_ = 0;
  Watched input_;
  std::array<Pipe, 2> pipes_;  // Indexed by pb::Output::Kind.
  Fd call_result_;
  bool exited_ = false;
};

}  // namespace hvd
