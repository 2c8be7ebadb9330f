#pragma once

#include <functional>
#include <list>

#include "runtime/base/reactor.h"
#include "runtime/transport/failure/abort_state.h"

namespace hvd {

// A spanning tree over a team that carries no data, only news that must reach ranks which are not
// in any operation: a call to a round, or an ending. A rank's death closes its links, and each part
// of the broken tree borders on it, so everyone hears. All state is under the reactor's lock.
class NoticeTree {
 public:
  // The first two return whether the news was new, and so is passed on.
  struct Listener {
    std::function<bool(uint64_t round)> summoned;
    std::function<bool(const Ending&)> ending;
    // The ending that a neighbour's vanishing amounts to. `error` is as in Moved.
    std::function<Ending(int member, int error)> vanished;
  };

  NoticeTree(Reactor& reactor, Listener listener)
      : reactor_(reactor), listener_(std::move(listener)) {}
  ~NoticeTree();

  void add_neighbour(int member, Descriptor socket);

  // These tell this rank's own listener too.
  void summon(uint64_t round) { summon(round, nullptr); }
  void announce(const Ending& ending) { announce(ending, nullptr); }
  // Tells the neighbours, news or not, so that they do not take what follows for a death.
  void leave(const Ending& ending);

 private:
  struct Neighbour {
    int member;
    Descriptor socket;
    std::string inbox;
  };

  void summon(uint64_t round, const Neighbour* source);
  void announce(const Ending& ending, const Neighbour* source);
  void send(const std::string& notice, const Neighbour* except);
  void hear(Neighbour& neighbour);
  void act_on(std::string_view notice, Neighbour& source);
  void drop(Neighbour& neighbour);

  Reactor& reactor_;
  Listener listener_;
  std::list<Neighbour> neighbours_;
};

}  // namespace hvd
