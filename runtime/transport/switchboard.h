#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "common/error.h"
#include "runtime/transport/handshake.h"
#include "runtime/transport/reactor.h"
#include "runtime/transport/socket.h"

namespace hvd {

// Answers other ranks' calls on the reactor's thread, whatever this rank is doing, and holds each
// proved connection until it is asked for. So dialling never waits for the peer's progress.
class Switchboard {
 public:
  // `identity` is the answerer's side of a handshake that has not begun.
  Switchboard(Reactor& reactor, Handshake identity)
      : reactor_(reactor), identity_(std::move(identity)) {}
  ~Switchboard();

  void listen(Descriptor listener, bool is_unix);
  Descriptor await(const LinkId& link, const Checkpoint& checkpoint);

 private:
  struct Call {
    Descriptor socket;
    Handshake handshake;
    bool answered = false;
    std::string inbox;
  };
  using CallRef = std::list<Call>::iterator;

  void accept(int listener, bool is_unix);
  void hear(CallRef call);
  void hang_up(CallRef call);

  Reactor& reactor_;
  const Handshake identity_;
  // Under the reactor's lock.
  std::vector<Descriptor> listeners_;
  std::list<Call> calls_;  // Not yet proved, oldest first.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<LinkId, Descriptor> proved_;
  std::optional<Error> broken_;
};

}  // namespace hvd
