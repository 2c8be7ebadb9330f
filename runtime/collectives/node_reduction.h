#pragma once

#include "runtime/collectives/algorithms.h"

namespace hvd {

// Reduces a node's arrays through its staging buffer, in chunks that stay in cache.
//
// A chunk is cut into one slice for each local member. Every member packs the slices that others
// own into its slot, reduces its own slice from all the slots, and unpacks the others' results. In
// one step it packs chunk t, reduces t - 1 and unpacks t - 2, so with two sets of buffers a chunk
// costs one barrier.
class NodeReduction {
 public:
  // Claims the staging buffer. Given `mapped`, the members' arrays are read where they lie instead
  // of being packed; the reducer must then load verbatim.
  NodeReduction(const CollectiveCall& call, const SgList& data)
      : peers_(call.peers), reducer_(*call.reducer), data_(data), mapped_(call.mapped) {}

  // Each of these is a whole allreduce on one node.
  void run();
  void run_as_pair();
  // Leaves the node's total of `range` at `to`, in wire elements. It ends with a barrier.
  void collect(Range range, std::byte* to);

 private:
  // Slots 0 to local_size_ - 1 hold inputs, and the next one results. Each mirrors a chunk.
  [[nodiscard]] std::byte* slot(size_t local_index, size_t step) const {
    return staging_ + (2 * local_index + step % 2) * chunk_size_ * wire_;
  }
  [[nodiscard]] Range my_slice(Range chunk) const {
    return slice_of(chunk, local_size_, me_, wire_);
  }
  template <typename Act>
  void around_my_slice(Range chunk, bool skip_mine, Act act) const;

  void take(Range chunk, size_t step) const;
  void take_and_pack(Range done, Range next, size_t step) const;
  void pack(Range chunk, size_t step) const;
  void reduce(Range chunk, size_t step, std::byte* results, bool to_output_too);
  void unpack(Range chunk, size_t step, bool skip_mine) const;

  Peers& peers_;
  const Reducer& reducer_;
  const SgList& data_;
  std::span<const SgList> mapped_;
  std::byte* staging_ = peers_.local.claim_staging();
  size_t local_size_ = peers_.layout.local().size();
  size_t me_ = static_cast<size_t>(peers_.layout.local_index);
  size_t wire_ = reducer_.wire_bytes();
  size_t chunk_size_ = peers_.tuning.shm_chunk_bytes / wire_;
  std::vector<const std::byte*> sources_{local_size_};
};

}  // namespace hvd
