#pragma once

#include "runtime/transport/peers.h"

namespace hvd {

// An alltoall as one member sees it, in bytes.
struct AlltoallSizes {
  std::function<size_t(size_t group_rank)> to;
  std::function<size_t(size_t group_rank)> from;
  // No member of this node has more for another, and all of them give the same number.
  size_t largest = 0;
};

// Collective. `input` holds this rank's blocks in order of receiver; `output` gets the blocks for
// it in order of sender.
void alltoall(Peers& peers, const AlltoallSizes& sizes, const std::byte* input, std::byte* output);

// Collective: the alltoall of one number for each member. It takes ceil(log2(members)) steps, with
// two links for each, and no member ever holds more numbers than it began with.
std::vector<int64_t> alltoall_numbers(Peers& peers, std::span<const int64_t> by_receiver);

}  // namespace hvd
