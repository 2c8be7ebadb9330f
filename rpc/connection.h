// The two ends of the gRPC service, over one connected socket. Handlers run on the event loop, and
// may destroy their connection. None runs after that, or after on_closed. A message waits for
// the loop to run again, unless it is flushed.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/event_loop.h"
#include "common/fd.h"
#include "proto/control.pb.h"

namespace grpc {
class Slice;
}  // namespace grpc

namespace hvd {

// A serialised command, of which any number of connections send one and the same copy. The bytes
// are gRPC's, because any of its threads may be the last to use them.
using SharedCommand = std::shared_ptr<const grpc::Slice>;

SharedCommand share_command(const pb::Command& command);

// The agent gets one command, with the fields of both parts.
struct SerialisedCommand {
  [[nodiscard]] size_t size() const;

  std::string own;
  SharedCommand shared;
};

// The launcher's end.
class AgentConnection {
 public:
  struct Handlers {
    std::function<void(const pb::Event&)> on_event;
    // This answers one call of read_output().
    std::function<void(const pb::Output&)> on_output;
    // This runs when the queue of commands has become empty.
    Callback on_sent;
    Callback on_closed;
  };

  AgentConnection(EventLoop& loop, Fd socket, Handlers handlers);
  ~AgentConnection();

  void send(SerialisedCommand command);
  // Begins to write without waiting for the loop, unless a write is under way.
  void flush();
  [[nodiscard]] size_t queued_commands() const;
  void read_output();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The agent's end.
class LauncherConnection {
 public:
  struct Handlers {
    std::function<void(const pb::Command&)> on_command;
    // This runs when the queue of output has become empty.
    Callback on_output_sent;
    Callback on_closed;
  };

  LauncherConnection(EventLoop& loop, Fd socket, Handlers handlers);
  ~LauncherConnection();

  void send(pb::Event event);
  void send(pb::Output output);
  [[nodiscard]] size_t queued_events() const;
  [[nodiscard]] size_t queued_outputs() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
