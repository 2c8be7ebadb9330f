#pragma once

#include <span>
#include <vector>

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/kernels/reducer.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// Reduces a node's arrays through its window, in chunks that stay in cache.
//
// A chunk is cut into one slice for each local member. Every member packs the slices that others
// own into its slot, reduces its own slice from all the slots, and unpacks the others' results. In
// one beat it packs chunk t, reduces t - 1 and unpacks t - 2, so with two sets of buffers a chunk
// costs one barrier.
class WindowReduction {
 public:
  // Claims the window. Given `by_place`, the members' arrays are read where they lie instead of
  // being packed; the reducer must then load verbatim.
  WindowReduction(Team& team, const Reducer& reducer, const Pieces& data,
                  std::span<const Pieces> by_place = {});

  // For a team on one node: the whole allreduce.
  void run();
  // Leaves the node's total of `range` at `to`, in wire elements. It ends with a barrier.
  void collect(Share range, std::byte* to);

 private:
  // Slots 0 to places_ - 1 hold inputs, and the next one results. Each mirrors a chunk.
  [[nodiscard]] std::byte* slot(size_t place, size_t beat) const {
    return window_ + (2 * place + beat % 2) * chunk_size_ * wire_;
  }
  [[nodiscard]] Share my_slice(Share chunk) const { return slice_of(chunk, places_, me_, wire_); }
  template <typename Act>
  void around_my_slice(Share chunk, bool skip_mine, Act act) const;

  void run_as_pair();
  void take(Share chunk, size_t beat) const;
  void take_and_pack(Share done, Share next, size_t beat) const;
  void pack(Share chunk, size_t beat) const;
  void reduce(Share chunk, size_t beat, std::byte* results, bool to_output_too);
  void unpack(Share chunk, size_t beat, bool skip_mine) const;

  Team& team_;
  const Reducer& reducer_;
  const Pieces& data_;
  std::span<const Pieces> by_place_;
  std::byte* window_;
  size_t places_, me_, wire_, chunk_size_;
  std::vector<const std::byte*> sources_;
};

// For a team on one node: each member gets the total of `by_member[member]`, and reduces only that.
void scatter_through_window(Team& team, const Reducer& reducer, std::span<const Pieces> by_member);

}  // namespace hvd
