#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/collectives/network_reduction.h"
#include "runtime/collectives/peer_memory.h"
#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// Every element is summed in one order, fixed by the placement: a node's members from first to
// last, then the nodes as in node_tree.h. So results depend neither on how tensors were fused nor
// on which of the methods below ran.
class Allreduce {
 public:
  explicit Allreduce(ProcessGroup& group)
      : group_(group), tree_(tree_of(group.layout())), peer_memory_(group), network_(group) {}

  // Valid until the next call of any method.
  const Reducer& reducer_for(const ReduceSpec& reduce_spec) {
    if (!reducer_ || reducer_->reduce_spec() != reduce_spec) make_reducer(reduce_spec);
    return *reducer_;
  }

  // Collective.
  void run(const ReduceSpec& reduce_spec, const ScatterGatherList& data);
  // Collective, for tensors that every member has in shared blocks. The formula must keep the
  // elements' width.
  void run(const ReduceSpec& reduce_spec, std::span<const SharedTensor> tensors);
  // Collective: each member gets the total of `by_member[member]`, as an allreduce would give it.
  void scatter(const ReduceSpec& reduce_spec, std::span<const ScatterGatherList> by_member);

  // For payloads that came with a round's messages: reduces every member's `count` loaded elements.
  void run_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                   std::byte* output, size_t count);

 private:
  static ReductionTree tree_of(const Layout& layout);
  void make_reducer(const ReduceSpec& reduce_spec);
  bool run_in_place(const ReduceSpec& reduce_spec, std::span<const SharedTensor> tensors);

  ProcessGroup& group_;
  const ReductionTree tree_;
  std::optional<Reducer> reducer_;  // The latest, which is nearly always the next too.
  PeerMemory peer_memory_;
  NetworkReduction network_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd
