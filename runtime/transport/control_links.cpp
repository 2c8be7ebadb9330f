#include "runtime/transport/control_links.h"

namespace hvd {

IoResult ControlLinks::Stream::receive_some() {
  char buffer[16384];
  const iovec room{buffer, sizeof buffer};
  const IoResult io = link->receive({&room, 1});
  inbox.append(buffer, io.bytes);
  return io;
}

bool ControlLinks::has_incoming(PollSet& awaited) {
  for (int distance = 1; distance < layout_.nodes(); distance *= 2) {
    Stream& from = by_node_.at(layout_.node_at(distance));
    if (!from.inbox.empty() || from.receive_some().error != 0 || !from.inbox.empty()) return true;
    awaited.push_back(from.link->readable(1));
  }
  return false;
}

bool ControlLinks::send(int node, PollSet& awaited) {
  if (sent_ == outbox_.size()) return true;
  Link& link = *by_node_.at(node).link;
  const iovec rest{&outbox_[sent_], outbox_.size() - sent_};
  const IoResult io = link.send({&rest, 1});
  if (io.error != 0) failures_.link_broken(layout_.members[node][0], io);
  sent_ += io.bytes;
  if (sent_ < outbox_.size()) awaited.push_back(link.writable());
  return sent_ == outbox_.size();
}

std::optional<std::string_view> ControlLinks::receive(int node, PollSet& awaited) {
  Stream& from = by_node_.at(node);
  for (;;) {
    if (const auto message = first_with_length(from.inbox)) return message;
    const IoResult io = from.receive_some();
    if (io.error != 0) failures_.link_broken(layout_.members[node][0], io);
    if (io.bytes == 0) break;
  }
  awaited.push_back(from.link->readable(1));
  return std::nullopt;
}

}  // namespace hvd
