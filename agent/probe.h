// Finds out which addresses really lead from one host to another. Each host answers with a token of
// its own, so that an address which every host has, such as docker0's, is not mistaken for it.
#pragma once

#include <string>
#include <vector>

#include "common/address.h"
#include "common/event_loop.h"
#include "proto/control.pb.h"

namespace hvd {

// Returns this host's addresses that the job may use between hosts.
std::vector<InterfaceAddress> offered_addresses(const pb::Prepare& request);

class ProbeListener {
 public:
  // Describes itself in `report`, or adds the problem that stops it.
  ProbeListener(EventLoop& loop, const pb::Prepare& request, pb::Prepared& report);

 private:
  void answer();

  Watched socket_;
  std::string token_;
};

// Tries all the addresses at once. It blocks for a few seconds if a target is out of reach.
pb::Probed probe_targets(const pb::Probe& request);

// Returns the last free port of the range, because ranks count up from the first.
int find_free_port(int first_port, int last_port);

}  // namespace hvd
