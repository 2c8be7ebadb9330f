// A socket that carries the messages of proto/node.proto, each after its length, and heartbeats.
#pragma once

#include <functional>
#include <string>

#include "common/callback_scope.h"
#include "proto/node.pb.h"
#include "rpc/heartbeat.h"

namespace hvd {

class NodeChannel {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{32} << 10;

  // Either may destroy the channel. Neither runs from the constructor or from send().
  struct Handlers {
    std::function<void(const pb::NodeMessage&)> on_message;
    std::function<void(const std::string& why)> on_closed;
  };

  NodeChannel(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers);

  void set_timeout(double seconds);
  void send(const pb::NodeMessage& message);
  // The seconds since the peer was last heard.
  [[nodiscard]] double silence() const { return heartbeat_.silence(); }

 private:
  void read();
  void close(const std::string& why);

  Watched socket_;
  Handlers handlers_;
  Heartbeat heartbeat_;
  CallbackScope scope_;
  std::string received_;
};

}  // namespace hvd
