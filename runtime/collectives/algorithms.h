// The algorithms of the collectives on host memory. The table in algorithms.cpp chooses among them.
//
// All of them sum every element in one order, fixed by the placement: a node's ranks from first to
// last, then the nodes as in node_tree.h. So a result depends neither on how tensors were fused nor
// on which algorithm ran.
#pragma once

#include <functional>
#include <span>

#include "runtime/collectives/channel.h"

namespace hvd {

// One fused collective, as this rank sees it.
struct CollectiveCall {
  Peers& peers;
  // allreduce: one list, of this rank's tensors. reducescatter: for each group rank, the rows whose
  // total it gets. allgather: for each group rank, where its bytes go here and, for this rank's
  // own, where they come from. Sizes may differ and be zero, so a broadcast is an allgather too.
  std::span<const SgList> lists;
  // The rest is for reductions.
  const Reducer* reducer = nullptr;
  Channel* channel = nullptr;
  std::span<const SgList> mapped;  // From PeerMemory::locate, if the tensors are in shared blocks.
};

// What the choice of an algorithm may depend on. It is the same on all ranks of a node, and all but
// `is_mapped` are the same on all ranks.
struct CallShape {
  size_t bytes = 0;
  int ranks = 1;
  int nodes = 1;
  size_t contributors = 0;  // The lists that are not empty.
  bool is_mapped = false;
  bool stores_verbatim = true;  // See Reducer.
};

using Algorithm = void (*)(const CollectiveCall&, const CallShape&);

Algorithm choose_algorithm(OpKind collective, const CallShape& shape);
// Collective: runs the algorithm that suits the call.
void run_collective(OpKind collective, const CollectiveCall& call);

// In network_reduction.cpp.
void allreduce_recursive_doubling(const CollectiveCall& call, const CallShape& shape);
void allreduce_rabenseifner(const CollectiveCall& call, const CallShape& shape);
void reducescatter_recursive_halving(const CollectiveCall& call, const CallShape& shape);
// In direct_reduction.cpp.
void allreduce_direct(const CollectiveCall& call, const CallShape& shape);
// In node_reduction.cpp.
void allreduce_two_ranks(const CollectiveCall& call, const CallShape& shape);
void allreduce_staged(const CollectiveCall& call, const CallShape& shape);
void reducescatter_pairwise(const CollectiveCall& call, const CallShape& shape);
// In allgather.cpp.
void allgather_two_ranks(const CollectiveCall& call, const CallShape& shape);
void allgather_staged(const CollectiveCall& call, const CallShape& shape);

// An alltoall as one rank sees it, in bytes. It has one algorithm, in alltoall.cpp.
struct AlltoallSizes {
  std::function<size_t(size_t group_rank)> to;
  std::function<size_t(size_t group_rank)> from;
  // No rank of this node has more for another, and all of them give the same number.
  size_t largest = 0;
};

// This is collective. `input` holds this rank's blocks in order of receiver, and `output` gets the
// blocks for it in order of sender.
void alltoall(Peers& peers, const AlltoallSizes& sizes, const std::byte* input, std::byte* output);

// This collective sends one number to each member. It takes ceil(log2(members)) hops, with two
// links for each, and no rank ever holds more numbers than it began with.
std::vector<int64_t> alltoall_numbers(Peers& peers, std::span<const int64_t> by_receiver);

}  // namespace hvd
