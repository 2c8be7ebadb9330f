#include "runtime/transport/failure/notice_tree.h"

#include <sys/socket.h>

#include "common/wire.h"
#include "runtime/base/socket.h"

namespace hvd {
namespace {

enum class Type : uint8_t { wake_up, abort_notice, leave_notice };

constexpr size_t kMaxReasonBytes = 8192;

std::string encode(Type type, const AbortNotice& abort_notice) {
  std::string notice;
  WireWriter(notice)
      .number(static_cast<uint8_t>(type))
      .number(abort_notice.last_good_sequence)
      .number(abort_notice.failed_rank + 1)
      .number(abort_notice.orderly ? 1 : 0)
      .bytes(abort_notice.reason.substr(0, kMaxReasonBytes));
  return notice;
}

}  // namespace

NoticeTree::~NoticeTree() {
  const auto guard = reactor_.lock();
  for (Neighbour& neighbour : neighbours_) drop(neighbour);
}

void NoticeTree::add_neighbour(int group_rank, Descriptor socket) {
  const auto guard = reactor_.lock();
  Neighbour& neighbour = neighbours_.emplace_back(Neighbour{group_rank, std::move(socket), {}});
  reactor_.watch(neighbour.socket.get(), [this, &neighbour] { receive(neighbour); });
}

void NoticeTree::send_wake_up(uint64_t round, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (!listener_.on_wake_up(round)) return;
  std::string notice;
  WireWriter(notice).number(static_cast<uint8_t>(Type::wake_up)).number(round);
  send(notice, source);
}

void NoticeTree::announce(const AbortNotice& abort_notice, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (listener_.abort_notice(abort_notice)) send(encode(Type::abort_notice, abort_notice), source);
}

void NoticeTree::leave(const AbortNotice& abort_notice) {
  const auto guard = reactor_.lock();
  send(encode(Type::leave_notice, abort_notice), nullptr);
  for (Neighbour& neighbour : neighbours_) drop(neighbour);
}

void NoticeTree::send(const std::string& notice, const Neighbour* except) {
  const std::string framed = with_length(notice);
  for (const Neighbour& neighbour : neighbours_) {
    if (&neighbour == except || !neighbour.socket) continue;
    // A neighbour that has stopped reading also stops the rounds, so little can pile up for it.
    // Should its buffer fill all the same, closing the link is how it hears that all is lost.
    const IoResult io = send_some(neighbour.socket, framed);
    if (io.error == 0 && io.bytes < framed.size()) ::shutdown(neighbour.socket.get(), SHUT_RDWR);
  }
}

void NoticeTree::receive(Neighbour& neighbour) {
  int error = receive_some(neighbour.socket, neighbour.inbox).error;
  try {
    while (const auto notice = first_with_length(neighbour.inbox)) {
      dispatch(*notice, neighbour);
      neighbour.inbox.erase(0, kLengthBytes + notice->size());
    }
  } catch (const Error&) {
    error = EPROTO;
  }
  if (error != 0 && neighbour.socket) {
    drop(neighbour);
    announce(listener_.on_disconnect(neighbour.group_rank, error), &neighbour);
  }
}

void NoticeTree::dispatch(std::string_view notice, Neighbour& source) {
  WireReader in(notice);
  const auto type = static_cast<Type>(in.number());
  if (type == Type::wake_up) return send_wake_up(in.number(), &source);
  const AbortNotice abort_notice{in.number(), in.index() - 1, in.number() != 0,
                                 std::string(in.bytes())};
  if (type == Type::leave_notice) drop(source);
  announce(abort_notice, &source);
}

void NoticeTree::drop(Neighbour& neighbour) {
  reactor_.unwatch(neighbour.socket.get());
  neighbour.socket.close();
}

}  // namespace hvd
