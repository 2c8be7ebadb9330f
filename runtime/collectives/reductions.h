#pragma once

#include <optional>

#include "runtime/collectives/algorithms.h"
#include "runtime/collectives/peer_memory.h"

namespace hvd {

// A process group's reductions, with what they keep from one call to the next.
class Reductions {
 public:
  explicit Reductions(Peers& peers);

  // The result is valid until the next call of any method.
  const Reducer& reducer_for(const ReduceSpec& spec) {
    if (!reducer_ || reducer_->spec() != spec) make_reducer(spec);
    return *reducer_;
  }

  // These three are collective.
  void allreduce(const ReduceSpec& spec, const SgList& data, std::span<const SgList> mapped = {});
  // Every rank has these tensors in shared blocks. The reduction must keep the elements' width.
  void allreduce_shared(const ReduceSpec& spec, std::span<const SharedTensor> tensors);
  void reducescatter(const ReduceSpec& spec, std::span<const SgList> by_member);

  // Reduces every member's `count` loaded elements, which came as payloads with a round's messages.
  void reduce_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                      std::byte* output, size_t count);

 private:
  void make_reducer(const ReduceSpec& spec);

  Peers& peers_;
  ReductionTree tree_;
  std::optional<Reducer> reducer_;  // The latest one is nearly always the next too.
  PeerMemory peer_memory_;
  Channel channel_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
};

// Computes each tensor's Adasum along a balanced tree of neighbouring members, collectively. Where
// a level has an odd number, the last passes up unchanged. With `average_nodes_first`, each node's
// mean takes the place of its members. `tensors` are real floats of spec.dtype.
void adasum(Peers& peers, Reductions& reductions, const ReduceSpec& spec,
            std::span<const Piece> tensors, bool average_nodes_first);

}  // namespace hvd
