// Connects the debuggers in this host's workers to the launcher, and tells all workers when their
// time-outs are held: proto/debugging.h.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "common/local_listener.h"
#include "proto/control.pb.h"

namespace hvd {

class BreakpointServer {
 public:
  struct Handlers {
    std::function<void(pb::Event)> report;
    std::function<void(bool is_held)> on_hold;
  };

  // `name` is the start of the socket's name.
  BreakpointServer(EventLoop& loop, std::string name, Handlers handlers);

  // Expects a worker, and returns the variables by which it finds the sockets and the hold file.
  Environment register_worker(int worker);
  // Whether a rank on any host is at a breakpoint. A stop on this one holds the time-outs anyway.
  void hold_timeouts(bool is_held);
  void feed(const pb::DebuggerInput& input);
  // Lets a worker that was told to end go on, from this stop and from all later ones.
  void release(int worker);
  // Reports all stops again, for a launcher that has taken the job over.
  void hand_over();

 private:
  struct Stop {
    Watched socket;
    std::string unread;
    bool is_open = false;  // The first message has come.
    pb::Breakpoint state;  // Its text is all since the last line of input.
  };

  void accept(Fd socket);
  void read(uint64_t number);
  // Returns false if the stop is over.
  bool handle(Stop& stop, std::string_view message);
  void close(uint64_t number);
  void report(const pb::Breakpoint& state) const;
  void update_hold();

  EventLoop& loop_;
  std::string name_;
  Handlers handlers_;
  Fd hold_file_;
  LocalListener listener_;
  std::map<uint64_t, Stop> stops_;
  uint64_t last_number_ = 0;
  std::set<int> workers_;
  std::set<int> released_;
  bool is_held_by_launcher_ = false;
  bool is_held_ = false;
  Timer release_timer_;
  Timer hand_over_timer_;
};

}  // namespace hvd
