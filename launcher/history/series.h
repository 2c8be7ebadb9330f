// What a job's ranks have done over time, in a bounded number of intervals. Older ones are merged.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/history/store.h"

namespace hvd {

class Series {
 public:
  enum Measure { kStepRate, kWaiting, kCpu, kMemory, kGpu, kGpuMemory, kMeasures };
  static constexpr std::array<const char*, kMeasures> kKeys{"step_rate", "waiting", "cpu",
                                                            "memory",    "gpu",     "gpu_memory"};
  struct Interval {
    double from = 0;
    double to = 0;
    std::array<std::vector<float>, kMeasures> values;  // By rank. NaN is unknown.
  };

  Series() = default;
  // Takes what text() has given, and skips any line that it cannot read.
  explicit Series(std::string_view text);

  void add(Interval interval);
  [[nodiscard]] const std::vector<Interval>& intervals() const { return intervals_; }
  // Returns JSON lines: the version, and then each interval.
  [[nodiscard]] std::string text() const;

 private:
  void merge_shortest();

  std::vector<Interval> intervals_;
  mutable std::vector<std::string> lines_;  // By interval. Each is made when it is first needed.
};

// Returns that text, from the job's launcher if it answers. Older jobs have none.
std::string read_series(const StoredJob& job);

}  // namespace hvd
