#pragma once

#include <optional>
#include <string>

#include "proto/sample.pb.h"

namespace hvd {

// What is known of one rank. Spans of these are by rank.
struct RankSamples {
  std::optional<pb::WorkerSample> earlier;  // This is about a second older, to give rates.
  std::optional<pb::WorkerSample> latest;
  // Why there is no `latest`: "exited with status 0", "is on a host that does not answer".
  std::string absence;
};

}  // namespace hvd
