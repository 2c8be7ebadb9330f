#include "runtime/transport/failure/notice_tree.h"

#include "common/wire.h"

namespace hvd {
namespace {

enum class Type : uint8_t { wake_up, abort_notice, leave_notice };

constexpr size_t kMaxReasonBytes = 8192;

std::string encode(Type type, const AbortNotice& notice) {
  std::string message;
  WireWriter(message)
      .number(static_cast<uint8_t>(type))
      .number(notice.last_good_sequence)
      .number(notice.failed_rank + 1)
      .number(notice.orderly ? 1 : 0)
      .bytes(notice.reason.substr(0, kMaxReasonBytes))
      .number(notice.cut_off_from + 1);
  return message;
}

}  // namespace

NoticeTree::~NoticeTree() {
  const auto guard = reactor_.lock();
  for (Neighbour& neighbour : neighbours_) neighbour.link.reset();
}

void NoticeTree::listen() {
  const auto guard = reactor_.lock();
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.link) neighbour.link->watch([this, &neighbour] { receive(neighbour); });
  }
}

void NoticeTree::send_wake_up(uint64_t round, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (!listener_.on_wake_up(round)) return;
  std::string message;
  WireWriter(message).number(static_cast<uint8_t>(Type::wake_up)).number(round);
  send(message, source);
}

void NoticeTree::announce(const AbortNotice& notice, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (listener_.on_abort_notice(notice)) send(encode(Type::abort_notice, notice), source);
}

void NoticeTree::leave(const AbortNotice& notice) {
  const auto guard = reactor_.lock();
  send(encode(Type::leave_notice, notice), nullptr);
  for (Neighbour& neighbour : neighbours_) neighbour.link.reset();
}

void NoticeTree::send(const std::string& message, const Neighbour* except) {
  std::string framed = with_length(message);
  for (const Neighbour& neighbour : neighbours_) {
    if (&neighbour == except || !neighbour.link) continue;
    // A neighbour that has stopped reading also stops the rounds, so little can pile up for it.
    // Should its buffer fill all the same, closing the link is how it hears that all is lost.
    const iovec whole{framed.data(), framed.size()};
    std::ignore = neighbour.link->send({&whole, 1});  // receive() meets any error too.
  }
}

void NoticeTree::receive(Neighbour& neighbour) {
  int error = 0;
  try {
    while (neighbour.link && error == 0) {
      char buffer[16384];
      const iovec room{buffer, sizeof buffer};
      const IoResult io = neighbour.link->receive({&room, 1});
      error = io.error;
      if (io.bytes == 0) break;
      neighbour.inbox.append(buffer, io.bytes);
      while (const auto message = first_with_length(neighbour.inbox)) {
        dispatch(*message, neighbour);
        neighbour.inbox.erase(0, kLengthBytes + message->size());
      }
    }
  } catch (const Error&) {
    error = EPROTO;
  }
  if (error != 0 && neighbour.link) {
    neighbour.link.reset();
    announce(listener_.on_disconnect(neighbour.group_rank, error), &neighbour);
  }
}

void NoticeTree::dispatch(std::string_view message, Neighbour& source) {
  WireReader in(message);
  const auto type = static_cast<Type>(in.number());
  if (type == Type::wake_up) return send_wake_up(in.number(), &source);
  const AbortNotice notice{.last_good_sequence = in.number(),
                           .failed_rank = in.index() - 1,
                           .orderly = in.number() != 0,
                           .reason = std::string(in.bytes()),
                           .cut_off_from = in.index() - 1};
  if (type == Type::leave_notice) source.link.reset();
  announce(notice, &source);
}

}  // namespace hvd
