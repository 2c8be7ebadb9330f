#pragma once

#include <functional>
#include <span>

#include "runtime/collectives/channel.h"

namespace hvd {

// Reductions in a team that has several nodes.
//
// The array is cut into blocks. In each beat a node collects its total of one block in a ring in
// shared memory, and unpacks an earlier block that has come back. In between, the first few members
// of each node each take a parcel of the block through a Channel. A member that is alone on its
// node needs no ring: it sends from its input and receives into its output.
class NetworkReduction {
 public:
  explicit NetworkReduction(ProcessGroup& group) : group_(group), channel_(group) {}

  // Both are collective. `by_local_index` is as for NodeReduction.
  void run(const Reducer& reducer, const ScatterGatherList& data,
           std::span<const ScatterGatherList> by_local_index = {});
  // Each member gets the total of `by_member[member]`.
  void scatter(const Reducer& reducer, std::span<const ScatterGatherList> by_member);

 private:
  // The same on all members.
  struct Plan {
    Channel::Pattern pattern;
    size_t leaves = 0;
    size_t delay = 0;  // In beats, from a block's collection to its unpacking.
    size_t channels = 0;
    size_t blocks = 0;
    size_t slot_size = 0;  // The elements that a block has at most.
    // Where a segment begins. They are numbered through all blocks, by block, lane and seat.
    std::function<size_t(size_t segment)> cut;

    [[nodiscard]] size_t segments() const { return blocks * channels * leaves; }
    // A block's slot is free again two barriers after it was unpacked.
    [[nodiscard]] size_t slots() const { return delay + 2; }
    [[nodiscard]] Range block(size_t index) const {
      return {cut(index * channels * leaves), cut((index + 1) * channels * leaves)};
    }
  };

  [[nodiscard]] Plan plan_for(Channel::Pattern pattern, size_t count, size_t wire_bytes) const;
  void stream(const Reducer& reducer, const Plan& plan, const ScatterGatherList& data,
              std::span<const ScatterGatherList> by_local_index);
  Range cut_chunk(const Plan& plan, size_t block, size_t wire_bytes);

  ProcessGroup& group_;
  Channel channel_;
};

}  // namespace hvd
