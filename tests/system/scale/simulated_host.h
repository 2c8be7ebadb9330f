// An agent and its ranks as the launcher sees them: the real link and relay, on loopback, with no
// process behind them.
//
// The job's command is two words, a scenario and the number of the worker that it is about. Each
// rank goes through the rendezvous with contributions like the runtime's, checks the answers,
// prints "ready", and waits for SIGUSR1. Then:
//
//   finish   Every rank prints a line and exits.
//   fail     That worker exits with status 3, and the others fail for the lack of it.
//   stall    The others wait for that worker in an allreduce.
//   backlog  The same, but the agents answer the launcher only after 4 s of other events.
//   outage   The agent of every second host fails.
//
// In an elastic job the others join again instead of failing. SIGUSR2 makes any rank finish.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "agent/table_relay.h"
#include "proto/frames.h"
#include "rpc/link.h"

namespace hvd {

class SimulatedHost {
 public:
  // Among the hosts of one process.
  struct Shared {
    struct Table {
      std::string packed;
      frames::Frame frame;
    };
    // The latest. Every host gets the same ones, and a real host has its own cores to decode them.
    std::deque<Table> tables;
    uint64_t commands = 0;  // Without heartbeats and polls, which come with time.
    uint64_t bytes = 0;
  };

  SimulatedHost(EventLoop& loop, Fd socket, Shared& shared);

 private:
  struct Rank {
    uint64_t connection = 0;
    int rank = 0;
    int size = 0;
    int host = 0;
    uint64_t generation = 0;
    int exchanges = 0;  // That it has begun in this generation.
    std::string contribution;
    bool has_notice = false;
    bool stalled = false;
  };

  void obey(const pb::Command& command);
  void prepare(const pb::Prepare& request);
  void probe(const pb::Probe& request);
  void sample_after(const pb::SampleRequest& request, int events);
  void sample_workers(const pb::SampleRequest& request);
  void deliver(const pb::Deliver& delivery);
  const frames::Frame& decode(const std::string& packed);
  void signal(int worker, int number);
  void follow_plot(int worker);

  void join(int worker, bool intact);
  void take(int worker, const frames::Frame& frame);
  void go_on(int worker);
  void lose_peer(int worker, const std::string& reason);
  void print(int worker, pb::Output::Kind kind, const std::string& text);
  void end(int worker, ExitStatus status);
  [[nodiscard]] pb::Event step_of(int worker) const;

  LauncherLink link_;
  TableRelay relay_;
  Shared& shared_;
  Timer backlog_;
  std::string plot_;
  int victim_ = 0;
  bool elastic_ = false;
  std::string boot_id_;
  std::map<int, Rank> ranks_;  // By worker.
  uint64_t last_connection_ = 0;
};

}  // namespace hvd
