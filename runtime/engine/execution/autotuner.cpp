#include "runtime/engine/execution/autotuner.h"

#include <cmath>
#include <utility>

#include "common/text.h"

namespace hvd {
namespace {

constexpr size_t kMeasurementsPerTrial = 5;
// A smaller gain is more likely noise than a reason to leave a default.
constexpr double kMinGain = 1.03;

std::string log_line(const Tuning& tuning, double score) {
  return cat(tuning.shm_chunk_bytes >> 10, ',', tuning.network_chunk_bytes >> 10, ',',
             std::round(score * 10) / 10, '\n');
}

}  // namespace

Autotuner::Autotuner(const Autotune& budget, const Tuning& start, bool tunes_shm,
                     bool tunes_network)
    : budget_(budget), tuning_(start), best_(start) {
  if (!budget.enabled || (!tunes_shm && !tunes_network)) return;
  const auto add = [&](size_t Tuning::* size, std::initializer_list<size_t> kibibytes) {
    for (const size_t kib : kibibytes) {
      if (kib << 10 != start.*size) trials_.push_back({size, kib << 10});
    }
  };
  trials_.push_back({&Tuning::shm_chunk_bytes, start.shm_chunk_bytes});
  if (tunes_network) add(&Tuning::network_chunk_bytes, {256, 1024, 512, 128, 2048});
  if (tunes_shm) add(&Tuning::shm_chunk_bytes, {128, 512, 256, 64, 1024, 32});
  trials_.resize(std::min(trials_.size(), budget.max_samples));
}

bool Autotuner::count(size_t bytes) {
  bytes_ += bytes;
  return ++batches_ % budget_.steps_per_sample == 0;
}

std::string Autotuner::measured(double microseconds) {
  scores_.push_back(static_cast<double>(std::exchange(bytes_, 0)) / microseconds);
  if (scores_.size() < kMeasurementsPerTrial) return {};
  std::ranges::sort(scores_);
  const double median = scores_[scores_.size() / 2];
  scores_.clear();
  if (budget_.warmup_samples == 0) return conclude_trial(median);
  --budget_.warmup_samples;
  return {};
}

std::string Autotuner::conclude_trial(double score) {
  std::string lines = log_line(tuning_, score);
  if (score > best_score_ * kMinGain) {
    best_ = tuning_;
    best_score_ = score;
  }
  tuning_ = best_;
  if (++next_ == trials_.size()) return lines + log_line(best_, best_score_);
  tuning_.*trials_[next_].size = trials_[next_].bytes;
  return lines;
}

}  // namespace hvd
