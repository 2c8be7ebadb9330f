// Gets frames (proto/frames.h) to workers, through their agents. In a large job most agents fetch
// the frames that go to all ranks from each other: agent/table_relay.h.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "launcher/hosts/host_pool.h"
#include "launcher/policy/placement.h"
#include "proto/frames.h"

namespace hvd {

class FrameSender {
 public:
  // The hosts to which the launcher sends a table itself. A job of no more needs no relays.
  static constexpr int kDirectHosts = 64;

  explicit FrameSender(HostPool& pool) : pool_(pool) {}

  void to_one(int host, uint64_t connection, const frames::Frame& frame);
  // `connections` is by rank.
  void to_all(const Placement& placement, const std::vector<uint64_t>& connections,
              const frames::Frame& frame);

  void on_event(int host, const pb::Event& event);
  void forget(int host);

 private:
  struct Fetch {
    int source = 0;
    SharedCommand table;
  };

  HostPool& pool_;
  uint64_t tables_ = 0;
  std::map<int, std::string> relay_tickets_;  // By host, for those that have never failed to relay.
  std::map<int, std::map<uint64_t, Fetch>> fetches_;  // Unfinished ones, by host and table.
};

}  // namespace hvd
