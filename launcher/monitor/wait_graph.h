// Explains a stall in torch.distributed by the wait-for graph. A wait is a call that some ranks are
// in, and its edges lead to the ranks that it lacks. Following them ends at ranks that wait for
// nobody, which are to blame, or in a cycle.
#pragma once

#include <span>
#include <string>

#include "launcher/monitor/rank_samples.h"
#include "launcher/policy/placement.h"

namespace hvd {

// Returns the report, or "" if no rank has waited in torch.distributed for `min_seconds`.
std::string torch_stall_report(std::span<const RankSamples> ranks, const Placement& placement,
                               double min_seconds);

// Whether that wait lacks no rank. It may then be one that has ended while the ranks were sampled.
bool is_torch_stall_unexplained(std::span<const RankSamples> ranks, const Placement& placement,
                                double min_seconds);

}  // namespace hvd
