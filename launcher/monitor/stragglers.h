// Finds the ranks that take longer over their work than the others, who then wait for them.
//
// Ranks that train together take their steps together, so a rank's pace shows in the share of the
// time that it is busy, and not waiting for others.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/monitor/rank_samples.h"

namespace hvd {

struct Stragglers {
  std::vector<int> ranks;  // In order.
  int slowest = 0;
  int typical = 0;      // The rank that they are compared with.
  double slowdown = 0;  // The slowest one's: 0.2 if its work takes 20% longer.
  double excess = 0;    // The share of the job's time that this costs.
};

class StragglerDetector {
 public:
  // A rank is judged on this many slices of time. With one more, for the slice in which it became
  // slow, they make the straggler time.
  static constexpr int kSlices = 5;

  // Takes what a slice's two ends have. An idle rank, or one that is not seen, is left out.
  void add_slice(std::span<const RankSamples> ranks);
  // Whether the last slice has a slow rank, and the ranks do not sample themselves anyway.
  [[nodiscard]] bool wants_profiles() const;
  // `is_named` lowers the bar, so that a rank at the bar is not named again and again.
  [[nodiscard]] std::optional<Stragglers> find(bool is_named) const;

 private:
  struct Slice {
    double seconds = 0;
    bool is_sampled = false;  // The waiting is known from samples, and so only roughly.
    bool uses_nccl = false;
    std::vector<double> busy;  // By rank, from 0 to 1, or NaN.

    // The share of the time that a quick rank's work takes. With NCCL its GPU's part of that passes
    // for waiting, so all but the slow rank's excess is taken for it.
    [[nodiscard]] double usual_work(double typical_busy, double excess) const {
      return uses_nccl ? 1 - excess : typical_busy;
    }
  };

  std::deque<Slice> slices_;
};

// Returns "train.py:31 in main", for the line at which `slow` works longest beyond `typical`.
std::string line_of_excess(const pb::WorkerSample& slow, const pb::WorkerSample& typical);

}  // namespace hvd
