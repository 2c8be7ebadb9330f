#include "rpc/node_channel.h"

#include <sys/socket.h>

#include "common/io.h"
#include "common/text.h"

namespace hvd {
namespace {

constexpr size_t kLengthBytes = 2;  // The high byte comes first.

size_t length_of(const std::string& bytes) {
  return size_t{static_cast<uint8_t>(bytes[0])} << 8 | static_cast<uint8_t>(bytes[1]);
}

}  // namespace

NodeChannel::NodeChannel(EventLoop& loop, Fd socket, double timeout_seconds, Handlers handlers)
    : socket_(loop, std::move(socket)),
      handlers_(std::move(handlers)),
      heartbeat_(loop),
      scope_(loop) {
  socket_.when_readable([this] { read(); });
  set_timeout(timeout_seconds);
}

void NodeChannel::set_timeout(double seconds) {
  heartbeat_.start(
      seconds, [this] { send({}); },
      [=, this] { close(cat("it was silent for ", seconds, " s")); });
}

// Messages are few and small, so a full socket means a peer that has stopped reading.
void NodeChannel::send(const pb::NodeMessage& message) {
  if (!socket_) return;
  const std::string body = message.SerializeAsString();
  const std::string bytes =
      cat(static_cast<char>(body.size() >> 8), static_cast<char>(body.size()), body);
  if (body.size() > kMaxMessageBytes ||
      ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) {
    ::shutdown(socket_.get(), SHUT_RDWR);
  }
}

// One call reads one part of one message, so that no peer can keep the loop from other work.
void NodeChannel::read() {
  const size_t wanted = kLengthBytes + (received_.size() < kLengthBytes ? 0 : length_of(received_));
  if (wanted > kLengthBytes + kMaxMessageBytes) return close("it has sent something else");
  const auto bytes = read_some(socket_.get(), wanted - received_.size());
  if (!bytes) return socket_.when_readable([this] { read(); });
  if (bytes->empty()) return close("the connection closed");
  received_ += *bytes;
  scope_.post([this] { read(); });
  if (received_.size() < kLengthBytes || received_.size() < kLengthBytes + length_of(received_))
    return;
  pb::NodeMessage message;
  if (!message.ParseFromString(std::exchange(received_, "").substr(kLengthBytes))) {
    return close("it has sent something else");
  }
  heartbeat_.on_message();
  if (message.kind_case() != pb::NodeMessage::KIND_NOT_SET)
    std::function(handlers_.on_message)(message);
}

void NodeChannel::close(const std::string& why) {
  socket_.close();
  heartbeat_.stop();
  scope_.cancel();
  std::function(handlers_.on_closed)(why);
}

}  // namespace hvd
