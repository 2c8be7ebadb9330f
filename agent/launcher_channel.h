// The agent's way to whichever launcher has its job. A launcher is absent while it is silent,
// suspended or disconnected. Events and output then wait here, until it or its successor resumes
// the link, or until the orphan timeout has passed.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "agent/output_buffer.h"
#include "agent/resume_server.h"
#include "rpc/link.h"

namespace hvd {

class LauncherChannel {
 public:
  // The output that waits for an absent launcher. docs/guides/job-control.md states this.
  static constexpr size_t kMaxWaitingBytes = size_t{64} << 20;
  // A launcher that is present holds up the workers' writes once this many pieces wait.
  static constexpr size_t kMaxBacklog = 8;

  struct Handlers {
    std::function<void(const pb::Command&)> on_command;
    // This runs when is_backlogged() or is_full() may have become false.
    Callback on_writable;
    Callback on_absent;
    // This returns the first event for another launcher.
    std::function<pb::Event()> on_taken_over;
    // No launcher will come any more.
    Callback on_lost;
  };

  LauncherChannel(EventLoop& loop, Fd socket, Handlers handlers);

  void send(pb::Event event) { link_.send(std::move(event)); }
  void send(pb::Output output);
  [[nodiscard]] bool is_full() const;
  // Whether the workers' writes should block. They never wait for an absent launcher.
  [[nodiscard]] bool is_backlogged() const { return !is_absent() && is_full(); }
  [[nodiscard]] bool is_absent() const { return interruption_ || terms_.suspended(); }

  // Stops waiting for a launcher.
  void give_up();
  // Returns the next piece that no launcher has stored. Only on_lost may call it.
  std::optional<pb::Output> take_output() { return output_.pop(); }

 private:
  void on_command(const pb::Command& command);
  void on_interrupted(Interruption interruption);
  void on_request(const resume::Request& request, Fd socket);
  void update();
  void flush_output();

  EventLoop& loop_;
  Handlers handlers_;
  LauncherLink link_;
  OutputBuffer output_;
  std::optional<ResumeServer> server_;
  std::vector<Fd> dismissers_;  // These wait for the agent's exit.
  pb::Terms terms_;
  double failure_timeout_ = 0;
  int epoch_ = 0;
  std::optional<Interruption> interruption_;
  Timer orphan_timer_;
  bool is_lost_ = false;
};

}  // namespace hvd
