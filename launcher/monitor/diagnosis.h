// Reads the ranks' observations: who is doing what, who is slow, and why a job stands still.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "launcher/policy/placement.h"
#include "proto/sample.pb.h"

namespace hvd {

// What is known of one rank. The spans below are by rank.
struct RankSamples {
  std::optional<pb::WorkerSample> earlier;  // From a second or so before, for rates.
  std::optional<pb::WorkerSample> latest;
  // Without `latest`, why: "exited with status 0", "is on a host that does not answer".
  std::string absence;
};

struct RankSummary {
  // "starting", "in init", "running", "waiting", "joined", "stopped", "shut down", or the absence.
  std::string state;
  std::string operation;  // The oldest in flight, else the last to end.
  double operations_per_second = 0;
  std::optional<double> waiting_share;  // Of the time between the two observations, from 0 to 1.
};

RankSummary summarize(const RankSamples& rank);

// The rank that hardly waits while most others wait for much of their time.
std::optional<int> find_straggler(std::span<const RankSamples> ranks);

// The seconds for which any rank has been waiting for one operation, or in init.
double longest_wait(std::span<const RankSamples> ranks);

// A few lines, without a last line end, on the longest wait. Empty if nothing waits.
std::string stall_report(std::span<const RankSamples> ranks, const Placement& placement);

}  // namespace hvd
