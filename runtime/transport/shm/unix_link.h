#pragma once

#include <sys/socket.h>

#include "runtime/base/reactor.h"
#include "runtime/transport/link.h"

namespace hvd {

// A link to a rank of the same node. Its Unix socket breaks only when that rank ends.
class UnixLink final : public Link {
 public:
  UnixLink(Descriptor socket, Reactor& reactor) : socket_(std::move(socket)), reactor_(reactor) {}
  ~UnixLink() override {
    if (is_watched_) reactor_.unwatch(socket_.get());
  }

  IoResult send(std::span<const iovec> parts) override {
    const IoResult io = send_some(socket_, parts);
    size_t bytes = 0;
    for (const iovec& part : parts) bytes += part.iov_len;
    if (is_watched_ && io.error == 0 && io.bytes < bytes) ::shutdown(socket_.get(), SHUT_RDWR);
    return io;
  }
  IoResult receive(std::span<const iovec> parts) override { return receive_some(socket_, parts); }
  pollfd writable() override { return {socket_.get(), POLLOUT, 0}; }
  pollfd readable(size_t /*wanted*/) override { return {socket_.get(), POLLIN, 0}; }
  std::optional<pollfd> drain() override { return std::nullopt; }

  void watch(std::function<void()> on_readable) override {
    is_watched_ = true;
    reactor_.watch(socket_.get(), std::move(on_readable));
  }

 private:
  Descriptor socket_;
  Reactor& reactor_;
  bool is_watched_ = false;
};

}  // namespace hvd
