// Python stacks as a stall report and `hvdrun stacks` show them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "launcher/monitor/rank_samples.h"
#include "launcher/policy/placement.h"

namespace hvd {

// Returns the stack of the thread that trains, or null.
const pb::Stack* main_stack(const pb::WorkerSample& sample);
bool has_frame_in(const pb::Stack& stack, std::string_view part_of_path);
// Returns ", at train.py:7 in step" for the user's innermost frame, or nothing.
std::string user_line(const pb::WorkerSample& sample);

// Returns the last part of a stall report, on the ranks of `order`, with a line end before it.
std::string stack_section(std::span<const RankSamples> ranks, const std::vector<int>& order,
                          const Placement& placement);

// Returns every thread of the `wanted` ranks.
std::string stacks_text(std::span<const RankSamples> ranks, const std::vector<int>& wanted,
                        const Placement& placement, bool as_json);

}  // namespace hvd
