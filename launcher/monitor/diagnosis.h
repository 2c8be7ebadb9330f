// Interprets the ranks' samples: who is doing what, who is slow, and why a job is stalled.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "launcher/monitor/rank_samples.h"
#include "launcher/policy/placement.h"

namespace hvd {

struct RankSummary {
  // "starting", "in init", "running", "waiting", "joined", "stopped", "shut down", or the absence.
  std::string state;
  std::string operation;  // The oldest operation in flight, else the last to end.
  double operations_per_second = 0;
  std::optional<double> waiting_fraction;  // The part of the time between the samples, 0 to 1.
};

RankSummary summarize(const RankSamples& rank);

// Returns the rank that hardly waits while most others wait for much of their time.
std::optional<int> find_straggler(std::span<const RankSamples> ranks);

// Returns the most seconds for which a rank has been waiting for one operation, or in init.
double longest_wait(std::span<const RankSamples> ranks);

// Returns a few lines on the longest wait, without a last line end, or "" if nothing waits.
std::string stall_report(std::span<const RankSamples> ranks, const Placement& placement);

}  // namespace hvd
