#include "runtime/transport/failure/notice_tree.h"

#include <sys/socket.h>

#include "common/wire.h"
#include "runtime/base/socket.h"

namespace hvd {
namespace {

enum class Type : uint8_t { summons, ending, farewell };

constexpr size_t kMaxReasonBytes = 8192;

std::string encode(Type type, const Ending& ending) {
  std::string notice;
  WireWriter(notice)
      .number(static_cast<uint8_t>(type))
      .number(ending.last_good_step)
      .number(ending.culprit + 1)
      .number(ending.orderly ? 1 : 0)
      .bytes(ending.reason.substr(0, kMaxReasonBytes));
  return notice;
}

}  // namespace

NoticeTree::~NoticeTree() {
  const auto guard = reactor_.lock();
  for (Neighbour& neighbour : neighbours_) drop(neighbour);
}

void NoticeTree::add_neighbour(int member, Descriptor socket) {
  const auto guard = reactor_.lock();
  Neighbour& neighbour = neighbours_.emplace_back(Neighbour{member, std::move(socket), {}});
  reactor_.watch(neighbour.socket.get(), [this, &neighbour] { hear(neighbour); });
}

void NoticeTree::summon(uint64_t round, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (!listener_.summoned(round)) return;
  std::string notice;
  WireWriter(notice).number(static_cast<uint8_t>(Type::summons)).number(round);
  send(notice, source);
}

void NoticeTree::announce(const Ending& ending, const Neighbour* source) {
  const auto guard = reactor_.lock();
  if (listener_.ending(ending)) send(encode(Type::ending, ending), source);
}

void NoticeTree::leave(const Ending& ending) {
  const auto guard = reactor_.lock();
  send(encode(Type::farewell, ending), nullptr);
  for (Neighbour& neighbour : neighbours_) drop(neighbour);
}

void NoticeTree::send(const std::string& notice, const Neighbour* except) {
  const std::string framed = with_length(notice);
  for (const Neighbour& neighbour : neighbours_) {
    if (&neighbour == except || !neighbour.socket) continue;
    // A neighbour that has stopped reading also stops the rounds, so little can pile up for it.
    // Should its buffer fill all the same, closing the link is how it hears that all is lost.
    const Moved moved = send_some(neighbour.socket, framed);
    if (moved.error == 0 && moved.bytes < framed.size())
      ::shutdown(neighbour.socket.get(), SHUT_RDWR);
  }
}

void NoticeTree::hear(Neighbour& neighbour) {
  int error = receive_some(neighbour.socket, neighbour.inbox).error;
  try {
    while (const auto notice = first_with_length(neighbour.inbox)) {
      act_on(*notice, neighbour);
      neighbour.inbox.erase(0, kLengthBytes + notice->size());
    }
  } catch (const Error&) {
    error = EPROTO;
  }
  if (error != 0 && neighbour.socket) {
    drop(neighbour);
    announce(listener_.vanished(neighbour.member, error), &neighbour);
  }
}

void NoticeTree::act_on(std::string_view notice, Neighbour& source) {
  WireReader in(notice);
  const auto type = static_cast<Type>(in.number());
  if (type == Type::summons) return summon(in.number(), &source);
  const Ending ending{in.number(), in.index() - 1, in.number() != 0, std::string(in.bytes())};
  if (type == Type::farewell) drop(source);
  announce(ending, &source);
}

void NoticeTree::drop(Neighbour& neighbour) {
  reactor_.unwatch(neighbour.socket.get());
  neighbour.socket.close();
}

}  // namespace hvd
