#include "launcher/monitor/stragglers.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/text.h"
#include "proto/python_state.h"

namespace hvd {
namespace {

// This is well under the 20% that must be found, and over what equal hosts differ by.
constexpr double kMinSlowdown = 0.12;
constexpr double kMinExcess = 0.05;
// Chance makes a difference of this many standard errors once in 3 million comparisons.
constexpr double kMinStandardErrors = 5;

double busy_share(const RankSamples& rank) {
  constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();
  if (!rank.earlier || !rank.latest) return kUnknown;
  const pb::WorkerSample& earlier = *rank.earlier;
  const pb::WorkerSample& latest = *rank.latest;
  const bool has_joined = !latest.pending().empty() && latest.pending(0).name() == "join";
  const double seconds = latest.clock() - earlier.clock();
  if (earlier.phase() != pb::WorkerSample::RUNNING || latest.phase() != earlier.phase() ||
      has_joined || seconds <= 0) {
    return kUnknown;
  }
  const double blocked = latest.progress().blocked() - earlier.progress().blocked();
  return 1 - std::clamp(blocked / seconds, 0.0, 1.0);
}

bool has_advanced(const RankSamples& rank) {
  return rank.latest->operations() != rank.earlier->operations() ||
         rank.latest->progress().steps() != rank.earlier->progress().steps();
}

}  // namespace

void StragglerDetector::add_slice(std::span<const RankSamples> ranks) {
  Slice slice;
  bool advances = false;
  for (const RankSamples& rank : ranks) {
    if (std::isnan(slice.busy.emplace_back(busy_share(rank)))) continue;
    slice.seconds = rank.latest->clock() - rank.earlier->clock();
    slice.is_sampled |= rank.latest->has_torch();
    slice.uses_nccl |= rank.latest->torch().uses_nccl();
    advances |= has_advanced(rank);
  }
  if (!advances) return;
  slices_.push_back(std::move(slice));
  if (slices_.size() > kSlices) slices_.pop_front();
}

bool StragglerDetector::wants_profiles() const {
  if (slices_.empty() || slices_.back().is_sampled) return false;
  std::vector<double> busy = slices_.back().busy;
  std::erase_if(busy, [](double share) { return std::isnan(share); });
  std::ranges::sort(busy);
  const double typical = busy[(busy.size() - 1) / 2];
  return busy.back() - typical >= std::max(kMinSlowdown * typical, kMinExcess);
}

std::optional<Stragglers> StragglerDetector::find(bool is_named) const {
  if (slices_.size() < kSlices) return std::nullopt;
  double seconds = 0;
  for (const Slice& slice : slices_) seconds += slice.seconds;
  std::vector<std::pair<double, int>> by_busy;
  for (int rank = 0; rank < std::ssize(slices_[0].busy); ++rank) {
    double busy = 0;
    for (const Slice& slice : slices_) busy += slice.busy[rank] * slice.seconds / seconds;
    if (!std::isnan(busy)) by_busy.emplace_back(busy, rank);
  }
  if (by_busy.size() < 2) return std::nullopt;
  std::ranges::sort(by_busy);
  // The lower median is a quick rank even if half of the ranks are slow.
  const auto [typical_busy, typical] = by_busy[(by_busy.size() - 1) / 2];
  Stragglers found{.typical = typical};
  const Slice& latest = slices_.back();  // A job's first may end before NCCL's use is known.
  for (const auto& [busy, rank] : by_busy) {
    const double excess = busy - typical_busy;
    const double variance = (busy * (1 - busy) + typical_busy * (1 - typical_busy)) /
                            (seconds * python_state::kSamplesPerSecond);
    const double noise = slices_[0].is_sampled ? std::sqrt(std::max(variance, 0.0)) : 0;
    const double bar = std::max({kMinSlowdown * latest.usual_work(typical_busy, excess), kMinExcess,
                                 kMinStandardErrors * noise});
    if (excess < (is_named ? bar / 2 : bar)) continue;
    // One long pause, as for a checkpoint, makes no straggler.
    std::vector<std::pair<double, double>> excesses;  // Each with the typical rank's share.
    excesses.reserve(slices_.size());
    for (const Slice& slice : slices_) {
      excesses.emplace_back(slice.busy[rank] - slice.busy[typical], slice.busy[typical]);
    }
    std::ranges::sort(excesses);
    if (excesses[is_named ? 2 : 1].first < excess / 2) continue;
    found.ranks.push_back(found.slowest = rank);
    // The mean would have a slice from before the rank became slow.
    const auto [usual_excess, usual_busy] = excesses[kSlices / 2];
    found.slowdown = usual_excess / std::max(latest.usual_work(usual_busy, usual_excess), 0.01);
    found.excess = excess;
  }
  std::ranges::sort(found.ranks);
  return found.ranks.empty() ? std::nullopt : std::optional(found);
}

std::string line_of_excess(const pb::WorkerSample& slow, const pb::WorkerSample& typical) {
  const auto most = std::ranges::max_element(slow.profile(), {}, [&](const pb::ProfileLine& line) {
    const auto same = std::ranges::find(typical.profile(), line.where(), &pb::ProfileLine::where);
    return line.share() - (same == typical.profile().end() ? 0 : same->share());
  });
  if (most == slow.profile().end()) return "";
  return cat(most->where(), most->inside().empty() ? "" : ", mostly inside ", most->inside());
}

}  // namespace hvd
