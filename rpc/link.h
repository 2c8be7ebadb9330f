// The two ends of the gRPC service, over a connected socket. Handlers run on the event loop.
// Each end sends heartbeats, and reports the other as lost when it falls silent.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/event_loop.h"
#include "common/fd.h"
#include "proto/control.pb.h"

namespace hvd {

// A serialised command, of which any number of links send one and the same copy.
using SharedCommand = std::shared_ptr<const std::string>;

// The launcher's link to one agent.
class AgentLink {
 public:
  struct Handlers {
    std::function<void(const pb::Event&)> on_event;
    // This answers one call of read_output().
    std::function<void(const pb::Output&)> on_output;
    // This runs when the queue of commands has become empty.
    Callback on_sent;
    std::function<void(const std::string& why)> on_lost;
  };

  AgentLink(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers);
  // Closes the connection, which ends the agent. No handler runs afterwards.
  ~AgentLink();

  // The agent gets one command, with the fields of both.
  void send(const pb::Command& command, const SharedCommand& shared = nullptr);
  void read_output();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The agent's link to its launcher.
class LauncherLink {
 public:
  struct Handlers {
    std::function<void(const pb::Command&)> on_command;
    // This runs when the queue of output has become empty.
    Callback on_output_sent;
    Callback on_lost;
  };

  LauncherLink(EventLoop& loop, Fd socket, Handlers handlers);
  // Closes the connection. No handler runs afterwards.
  ~LauncherLink();

  void set_timeout(double seconds);
  void send(pb::Event event);
  void send(pb::Output output);
  // Returns how many output messages wait to be sent.
  [[nodiscard]] size_t output_backlog() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
