// One worker as its agent sees it: its subreaper, and what it writes.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "agent/input_pipe.h"
#include "agent/subreaper.h"
#include "common/event_loop.h"
#include "common/process.h"
#include "rpc/link.h"

namespace hvd {

class Worker {
 public:
  struct Handlers {
    std::function<void(ExitStatus)> on_exit;
    Callback on_done;  // done() has come to hold.
    std::function<void(pb::Output)> on_output;
  };

  struct Plan {
    ProcessSpec process;
    Subreapers::Files files;
    Fd call_result;            // A file to send once it has exited, if there is one.
    bool takes_input = false;  // Otherwise its standard input is /dev/null.
    std::chrono::duration<double> patience{};  // With a limit on processes.
  };

  // Starts the process, or fails as that would. This must live until the tree is gone.
  Worker(EventLoop& loop, LauncherLink& link, Subreapers& subreapers, int id, Plan plan,
         Handlers handlers);

  // No handler runs before this.
  void follow();
  void signal(int number);
  // As Subreapers::relay.
  void relay(int number);
  // These two do nothing unless it takes input. Empty `bytes` end that.
  void feed(const std::string& bytes);
  void offer_input();
  // Has the subreaper end whatever is left of the worker's tree.
  void release();
  // Reading stops while the link has a backlog, which blocks the worker's writes. This resumes it.
  void resume_output();

  [[nodiscard]] pid_t subreaper() const { return subreaper_; }
  [[nodiscard]] bool was_told_to_end() const { return told_to_end_; }
  [[nodiscard]] bool exited() const { return exited_; }
  [[nodiscard]] bool tree_gone() const { return subreaper_ == 0; }
  // The tree is gone, and all that it wrote is with the link.
  [[nodiscard]] bool done() const;

 private:
  struct Pipe {
    Watched fd;
    bool awaited = false;
  };

  void lose_subreaper(ExitStatus status);
  void report_exit(ExitStatus status);
  void forward(pb::Output::Kind kind);
  void forward_call_result();
  void send(pb::Output::Kind kind, std::string data);

  LauncherLink& link_;
  int id_;
  Handlers handlers_;
  pid_t subreaper_ = 0;
  std::optional<InputPipe> input_;
  std::array<Pipe, 2> pipes_;  // Indexed by pb::Output::Kind.
  Fd call_result_;
  bool told_to_end_ = false;  // With SIGTERM.
  bool exited_ = false;
};

}  // namespace hvd
