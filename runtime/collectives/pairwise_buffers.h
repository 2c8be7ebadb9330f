#pragma once

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/peers.h"

namespace hvd {

// The staging buffer, divided into a buffer for every ordered pair of local ranks. In each step a
// rank fills its buffers, waits at a barrier, and empties those for it. A pair's two buffers change
// direction with every step, so a rank fills the one that it has just emptied, which is in its
// cache.
class PairwiseBuffers {
 public:
  // Claims the staging buffer. `largest` is the most bytes that any member has for another.
  PairwiseBuffers(Peers& peers, size_t largest)
      : staging_(peers.local.claim_staging()), local_size_(peers.layout.local().size()) {
    constexpr size_t kWorthTwoSteps = size_t{64} << 10;
    const size_t room = peers.tuning.shm_chunk_bytes / local_size_;
    const size_t wanted = largest >= kWorthTwoSteps ? divide_up(largest, 2) : room;
    bytes_ = divide_up(std::min(room, wanted), kLineBytes) * kLineBytes;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] std::byte* at(size_t from, size_t to, size_t step) const {
    return staging_ + (step % 2 == 0 ? from * local_size_ + to : to * local_size_ + from) * bytes_;
  }

 private:
  std::byte* staging_;
  size_t local_size_;
  size_t bytes_;
};

}  // namespace hvd
