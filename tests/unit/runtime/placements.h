// Where ranks are placed, and the sums that they should get there.
#pragma once

#include <bit>
#include <cmath>
#include <random>

#include "tests/unit/runtime/check_job.h"

namespace hvd::testing {

using Placement = std::vector<int>;

// One and many hosts, counts that are not powers of two, uneven and interleaved.
inline const std::vector<Placement> kPlacements{
    {0},          {0, 0},          {0, 0, 0},       {0, 1},
    {0, 0, 1, 1}, {0, 1, 2, 3, 4}, {0, 1, 0, 2, 1}, {0, 0, 0, 1, 2, 3, 4, 5, 6},
};

inline void on_every_placement(const std::function<void(const Rank&, const Placement&)>& body) {
  for (const Placement& placement : kPlacements) {
    for (const Settings& settings : {Settings(), tiny_settings()}) {
      INFO("hosts " << join(placement) << ", chunks of " << settings.max_shm_chunk_bytes);
      check_job(placement, settings, [&](const Rank& me) { body(me, placement); });
    }
  }
}

// Magnitudes vary so much that any other order of addition gives other bits.
inline std::vector<float> noise(int rank, size_t count) {
  std::minstd_rand random(1 + rank);
  std::vector<float> values(count);
  for (float& value : values) {
    value =
        std::ldexp(static_cast<float>(random() % 20001) - 10000, static_cast<int>(random() % 20));
  }
  return values;
}

inline std::vector<float> plus(std::vector<float> a, const std::vector<float>& b) {
  for (size_t i = 0; i < b.size(); ++i) a[i] += b[i];
  return a;
}

// The documented order, written out independently of the algorithms.
inline std::vector<float> sum_in_order(const Placement& placement, size_t count) {
  std::vector<std::vector<float>> sums;
  for (size_t rank = 0; rank < placement.size(); ++rank) {
    const auto host = static_cast<size_t>(placement[rank]);
    if (host == sums.size()) sums.emplace_back(count);
    sums[host] = plus(sums[host], noise(static_cast<int>(rank), count));
  }
  // Pair up from the left until a power of two is left, and then again from the left.
  for (size_t i = 0; sums.size() > 1; ++i) {
    if (std::has_single_bit(sums.size())) i = 0;
    sums[i] = plus(sums[i], sums[i + 1]);
    sums.erase(sums.begin() + static_cast<long>(i) + 1);
  }
  return sums[0];
}

}  // namespace hvd::testing
