// An agent's snapshot store, as its event loop sees it. The store holds what workers save, copies
// it to another host and writes it to a directory, all on threads of its own, and knows nothing of
// the contents. It has no thread or port until a worker uses it. See docs/guides/snapshots.md.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/callback_scope.h"
#include "common/local_listener.h"
#include "rpc/reverse_connection.h"

namespace hvd {
namespace snapshots {
class Service;
}

class SnapshotStore {
 public:
  struct Peer {
    std::string agent;
    std::string host;
    std::string ticket;  // It is empty if the job cannot have another host.
  };
  struct Listener {
    Fd socket;
    std::vector<std::string> addresses;
  };
  struct Handlers {
    // This returns nothing if the job cannot have another host, and throws if it cannot listen.
    std::function<std::optional<Listener>()> listen;
    // This runs when the first worker has come, or the ticket has changed. The launcher should
    // answer with introduce().
    Callback on_opened;
    std::function<void(const std::string&)> warn;
  };

  SnapshotStore(EventLoop& loop, Handlers handlers);

  void set_failure_timeout(double seconds) { timeout_ = seconds; }
  // Opens the port if a job that had one host may now have more.
  void listen_again();
  // The variables that let a worker in.
  [[nodiscard]] Environment variables() const;
  // Returns how other agents reach this one, once a worker has used the store.
  [[nodiscard]] const std::optional<Peer>& self() const { return self_; }
  // Workers wait for the first call, so that none looks for a snapshot among too few agents.
  // With `is_complete`, all agents but those in `arrived` have departed.
  void introduce(const std::vector<Peer>& arrived, const std::vector<std::string>& departed,
                 bool is_complete);

  // Has the newest whole snapshots written, and warns of each that is not. `done` gets the last
  // warning, or nothing. It runs at once if the store was never used, and otherwise in the order of
  // the calls.
  void flush(std::function<void(const std::string& failure)> done = [](const auto&) {});

 private:
  void accept(Fd worker);
  void open();
  void begin_flush();
  std::string listen();

  EventLoop& loop_;
  Handlers handlers_;
  std::string name_;
  std::string token_;
  double timeout_ = 30;
  std::shared_ptr<snapshots::Service> service_;
  std::optional<Peer> self_;
  std::optional<ReverseListener> peer_listener_;
  std::deque<std::function<void(const std::string&)>> flushes_;  // The first is under way.
  LocalListener worker_listener_;
  CallbackScope scope_{loop_};
};

}  // namespace hvd
