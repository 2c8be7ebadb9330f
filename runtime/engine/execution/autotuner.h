#pragma once

#include <string>
#include <vector>

#include "runtime/base/settings.h"

namespace hvd {

// Searches the sizes in which data moves, one after the other, for the program's own operations on
// its own hardware. A pure state machine: every member feeds it the same measurements, and so
// changes its tuning at the same step.
class Autotuner {
 public:
  static constexpr std::string_view kLogHeader = "chunk_kib,parcel_kib,score\n";
  // The sizes make no difference to smaller batches.
  static constexpr size_t kMinBatchBytes = size_t{256} << 10;

  // Shared memory is tuned where a node has several ranks, and the network with several nodes.
  Autotuner(const Autotune& budget, const Tuning& start, bool tunes_shm, bool tunes_network);

  [[nodiscard]] bool searching() const { return next_ < trials_.size(); }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }

  // Counts a batch, and says whether that completes a measurement.
  bool count(size_t bytes);
  // Takes the time that the measurement's batches took. Returns the log's new lines, if any.
  std::string measured(double microseconds);

 private:
  struct Trial {
    size_t Tuning::* size;
    size_t bytes;
  };

  std::string conclude_trial(double score);

  Autotune budget_;
  std::vector<Trial> trials_;
  size_t next_ = 0;
  Tuning tuning_, best_;
  double best_score_ = 0;
  size_t batches_ = 0, bytes_ = 0;
  std::vector<double> scores_;
};

}  // namespace hvd
