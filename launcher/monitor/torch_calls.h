// What one or two samples say about calls of torch.distributed, and how a report words that.
#pragma once

#include <string>

#include "proto/sample.pb.h"

namespace hvd {

using TorchOperation = pb::WorkerSample::Operation;

// Whether it is a send or a receive.
bool is_transfer(const TorchOperation& operation);
// Whether two ranks' collectives are at the same place in one group's order, as far as is known.
bool take_same_turn(const TorchOperation& one, const TorchOperation& other);
// Whether they are also the same call.
bool agree(const TorchOperation& one, const TorchOperation& other);

// Returns "all_reduce #12 (Float[3]) in the default group" or "recv from rank 2".
std::string describe_call(const TorchOperation& operation);

// Says what keeps a rank from its next collective, and where: "busy elsewhere, at train.py:7 in f".
std::string describe_activity(const pb::WorkerSample& sample);

struct LeftLoop {
  std::string place;  // "train.py:12", or "" if the rank has left no loop that the other is in.
  bool inside_another = false;  // The rank may just be at the end of an earlier epoch.
};
LeftLoop left_loop(const pb::WorkerSample& rank, const pb::WorkerSample& other);

}  // namespace hvd
