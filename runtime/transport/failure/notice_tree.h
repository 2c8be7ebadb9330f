#pragma once

#include <functional>
#include <vector>

#include "runtime/base/reactor.h"
#include "runtime/transport/failure/abort_state.h"
#include "runtime/transport/link.h"

namespace hvd {

// A spanning tree over a process group. It carries no data, only notices that must reach ranks
// which are in no operation: wake-ups and aborts. A rank's death closes its links, and each part of
// the broken tree borders on it, so every rank is told. All state is under the reactor's lock.
class NoticeTree {
 public:
  // The first two return whether the notice was new, and so is passed on.
  struct Listener {
    std::function<bool(uint64_t round)> on_wake_up;
    std::function<bool(const AbortNotice&)> on_abort_notice;
    // Returns the notice that a neighbour's closed link amounts to. `error` is as in IoResult.
    std::function<AbortNotice(int group_rank, int error)> on_disconnect;
  };

  NoticeTree(Reactor& reactor, Listener listener)
      : reactor_(reactor), listener_(std::move(listener)) {}
  ~NoticeTree();

  // Nothing is read from the neighbours until listen(), after which none may be added.
  void add_neighbour(int group_rank, LinkPtr link) {
    neighbours_.push_back({group_rank, std::move(link), {}});
  }
  void listen();

  struct Neighbour {
    int group_rank;
    LinkPtr link;
    std::string inbox;
  };
  // These tell this rank's own listener too.
  void send_wake_up(uint64_t round, const Neighbour* source = nullptr);
  void announce(const AbortNotice& notice, const Neighbour* source = nullptr);
  // Always tells the neighbours, so that they do not take the closing of the links for a death.
  void leave(const AbortNotice& notice);

 private:
  void send(const std::string& message, const Neighbour* except);
  void receive(Neighbour& neighbour);
  void dispatch(std::string_view message, Neighbour& source);

  Reactor& reactor_;
  Listener listener_;
  std::vector<Neighbour> neighbours_;
};

}  // namespace hvd
