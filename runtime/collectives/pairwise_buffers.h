#pragma once

#include "runtime/collectives/scatter_gather_list.h"
#include "runtime/transport/process_group.h"

namespace hvd {

// The window as a tray for every ordered pair of local members. In each beat a member fills its
// trays, waits at a barrier, and empties those for it. The two trays of a pair change direction
// with every beat, so a member fills the one that it has just emptied, which is in its cache.
class Trays {
 public:
  // Claims the window. `largest` is the most bytes that any member has for another.
  Trays(Team& team, size_t largest)
      : window_(team.claim_window()), places_(team.layout().local().size()) {
    constexpr size_t kWorthTwoBeats = size_t{64} << 10;
    const size_t room = team.tuning().chunk_bytes / places_;
    const size_t wanted = largest >= kWorthTwoBeats ? divide_up(largest, 2) : room;
    bytes_ = divide_up(std::min(room, wanted), kLineBytes) * kLineBytes;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] std::byte* at(size_t from, size_t to, size_t beat) const {
    return window_ + (beat % 2 == 0 ? from * places_ + to : to * places_ + from) * bytes_;
  }

 private:
  std::byte* window_;
  size_t places_;
  size_t bytes_;
};

}  // namespace hvd
