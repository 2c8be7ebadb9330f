#pragma once

#include <map>
#include <optional>

#include "common/wire.h"
#include "runtime/transport/layout.h"
#include "runtime/transport/link.h"

namespace hvd {

// A leader's links to the leaders whose distance from it is a power of two. No method blocks: one
// that cannot finish appends what it waits for to `awaited`.
class ControlLinks {
 public:
  ControlLinks(const Layout& layout, FailureHandler& failures)
      : layout_(layout), failures_(failures) {}

  void add(int node, LinkPtr link) { by_node_.emplace(node, Stream{std::move(link), {}}); }

  // Returns whether a message has begun to arrive. A closed link counts too, so that the exchange
  // finds it and reports it.
  bool has_incoming(PollSet& awaited);

  // Sends what `write` appends to a string to the node `distance` before this one, and gives `read`
  // the message of the node `distance` after it. Call again until it returns true.
  template <typename Write, typename Read>
  bool exchange(int distance, Write write, Read read, PollSet& awaited) {
    if (outbox_.empty()) append_with_length(outbox_, [&] { write(outbox_); });
    const bool is_sent = send(layout_.node_at(-distance), awaited);
    const std::optional<std::string_view> message = receive(layout_.node_at(distance), awaited);
    if (!is_sent || !message) return false;
    read(*message);
    by_node_.at(layout_.node_at(distance)).inbox.erase(0, kLengthBytes + message->size());
    outbox_.clear();
    sent_ = 0;
    return true;
  }

 private:
  struct Stream {
    LinkPtr link;
    std::string inbox;

    IoResult receive_some();
  };

  bool send(int node, PollSet& awaited);
  std::optional<std::string_view> receive(int node, PollSet& awaited);

  const Layout& layout_;
  FailureHandler& failures_;
  std::map<int, Stream> by_node_;
  std::string outbox_;
  size_t sent_ = 0;
};

}  // namespace hvd
