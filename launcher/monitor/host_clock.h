// Converts a host's times to the launcher's clock, by Cristian's algorithm: the host has read its
// clock between a request and the reply, so the quickest exchange tells the most. The quickest of
// each half of a trace is used, which also follows a clock that drifts.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace hvd {

class HostClock {
 public:
  // Times are in nanoseconds. The first and the last are on the launcher's clock.
  void add(int64_t asked_at, int64_t host_time, int64_t answered_at) {
    const int64_t error = (answered_at - asked_at) / 2;
    exchanges_.push_back({host_time, asked_at + error - host_time, error});
  }

  // Call it after the last add(), of which there must be one, and before the members below.
  void estimate() {
    const int64_t halfway = exchanges_.front().time / 2 + exchanges_.back().time / 2;
    const auto middle = std::ranges::upper_bound(exchanges_, halfway, {}, &Exchange::time);
    first_ = last_ = *std::ranges::min_element(exchanges_, {}, &Exchange::error);
    if (middle == exchanges_.begin() || middle == exchanges_.end()) return;
    const Exchange early =
        *std::ranges::min_element(exchanges_.begin(), middle, {}, &Exchange::error);
    const Exchange late = *std::ranges::min_element(middle, exchanges_.end(), {}, &Exchange::error);
    // A difference that the errors explain is no drift.
    if (std::abs(late.offset - early.offset) <= early.error + late.error) return;
    first_ = early;
    last_ = late;
  }

  [[nodiscard]] int64_t to_launcher(int64_t host_time) const {
    if (first_.time == last_.time) return host_time + first_.offset;
    const double share = static_cast<double>(host_time - first_.time) /
                         static_cast<double>(last_.time - first_.time);
    return host_time + first_.offset +
           std::llround(share * static_cast<double>(last_.offset - first_.offset));
  }
  // How far the host's clock is ahead, and by how much that may be wrong.
  [[nodiscard]] int64_t lead() const { return -first_.offset; }
  [[nodiscard]] int64_t error() const { return std::max(first_.error, last_.error); }

 private:
  struct Exchange {
    int64_t time = 0;  // On the host.
    int64_t offset = 0;
    int64_t error = 0;
  };

  std::vector<Exchange> exchanges_;
  Exchange first_;
  Exchange last_;
};

}  // namespace hvd
