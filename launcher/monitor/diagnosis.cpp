#include "launcher/monitor/diagnosis.h"

#include <algorithm>
#include <map>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/monitor/rank_groups.h"
#include "launcher/monitor/stack_view.h"
#include "launcher/monitor/wait_graph.h"

namespace hvd {
namespace {

using pb::WorkerSample;
using Operation = WorkerSample::Operation;

// A rank counts as waiting once its operation has been in flight this long.
constexpr double kMinWaitSeconds = 1;
constexpr double kMinStragglerGap = 0.25;

bool has_joined(const WorkerSample& sample) {
  return std::ranges::any_of(sample.pending(), [](auto& op) { return op.name() == "join"; });
}

// Returns null if nothing but a join is in flight, because a join is meant to wait.
const Operation* oldest_pending(const WorkerSample& sample) {
  const auto found =
      std::ranges::find_if(sample.pending(), [](auto& op) { return op.name() != "join"; });
  return found == sample.pending().end() ? nullptr : &*found;
}

double wait_of(const RankSamples& rank) {
  if (!rank.latest) return 0;
  if (rank.latest->phase() == WorkerSample::IN_INIT) return rank.latest->phase_age();
  const Operation* oldest = oldest_pending(*rank.latest);
  return oldest != nullptr ? oldest->age() : 0;
}

// What the job is stuck on: an operation, or init if the name is empty.
struct Stall {
  uint64_t set = 0;
  std::string name;

  auto operator<=>(const Stall&) const = default;

  [[nodiscard]] bool is(const Operation& op) const { return op.set() == set && op.name() == name; }
  [[nodiscard]] bool awaited_by(const WorkerSample& sample) const {
    if (name.empty()) return sample.phase() == WorkerSample::IN_INIT;
    return std::ranges::any_of(sample.pending(), [this](auto& op) { return is(op); });
  }
  // A loop may have queued the same name several times, and the oldest is the one that counts.
  [[nodiscard]] bool waits_for(Operation::Wait what, const WorkerSample& sample) const {
    const auto oldest = std::ranges::find_if(sample.pending(), [this](auto& op) { return is(op); });
    return oldest != sample.pending().end() && oldest->waits_for() == what;
  }
  [[nodiscard]] bool needs(const WorkerSample& sample) const {
    // A rank that has joined need not submit anything, but must still take part.
    if (set == 0) return name.empty() || !has_joined(sample) || sample.stopped();
    return std::ranges::find(sample.sets(), set) != sample.sets().end();
  }
};

// Returns the long wait that most ranks share. The other ranks are then the ones to blame.
Stall main_stall(std::span<const RankSamples> ranks) {
  const double longest = longest_wait(ranks);
  std::map<Stall, int> waiters;
  for (const RankSamples& rank : ranks) {
    if (wait_of(rank) < longest / 2) continue;
    const Operation* oldest = oldest_pending(*rank.latest);
    ++waiters[oldest != nullptr ? Stall{oldest->set(), oldest->name()} : Stall{}];
  }
  return std::ranges::max_element(waiters, {}, [](auto& entry) { return entry.second; })->first;
}

struct MissingRanks {
  RankGroups groups;
  std::vector<int> ranks;
  bool other_names = false;

  void add(int rank, const RankSamples& samples, const Stall& stall) {
    ranks.push_back(rank);
    if (!samples.latest) return groups.add(rank, ": " + samples.absence);
    const WorkerSample& sample = *samples.latest;
    std::string state = ": running";
    if (sample.phase() == WorkerSample::BEFORE_INIT) state = ": has not called init()";
    if (sample.phase() == WorkerSample::SHUT_DOWN) state = ": has shut down";
    if (sample.uninterruptible()) state = ": blocked in the kernel, as by a disk or file server";
    if (sample.stopped()) state = ": stopped by a signal or a debugger";

    const Operation* pending = oldest_pending(sample);
    if (pending != nullptr && stall.awaited_by(sample)) {
      const bool on_gpu = !sample.stopped() && stall.waits_for(Operation::OWN_GPU, sample);
      groups.add(rank, on_gpu ? ": has submitted it, but its GPU is still busy with earlier work"
                              : state + ", after submitting it");
    } else if (pending != nullptr) {
      other_names = other_names || (!sample.stopped() && pending->set() == stall.set);
      groups.add(
          rank,
          cat(sample.stopped() ? state + "," : ":", " waiting for ", in_quotes(pending->name()),
              pending->set() == stall.set ? " instead" : " in another process set"),
          cat(", for ", seconds_text(pending->age())));
    } else if (sample.recent().empty()) {
      groups.add(rank,
                 state + (sample.phase() == WorkerSample::RUNNING ? "; no operation yet" : ""));
    } else {
      groups.add(rank, cat(state, "; last finished ", in_quotes(sample.recent(0).name())),
                 cat(' ', seconds_text(sample.recent(0).age()), " ago"));
    }
  }
};

}  // namespace

RankSummary summarize(const RankSamples& rank) {
  if (!rank.latest) return {rank.absence};
  const WorkerSample& sample = *rank.latest;
  RankSummary summary{wait_of(rank) >= kMinWaitSeconds ? "waiting" : "running"};
  if (has_joined(sample)) summary.state = "joined";
  if (sample.phase() == WorkerSample::BEFORE_INIT) summary.state = "starting";
  if (sample.phase() == WorkerSample::IN_INIT) summary.state = "in init";
  if (sample.phase() == WorkerSample::SHUT_DOWN) summary.state = "shut down";
  if (sample.stopped()) summary.state = "stopped";
  if (!sample.recent().empty()) summary.operation = sample.recent(0).name();
  if (!sample.pending().empty()) summary.operation = sample.pending(0).name();

  const double interval = rank.earlier ? sample.clock() - rank.earlier->clock() : 0;
  if (interval <= 0 || sample.phase() != WorkerSample::RUNNING) return summary;
  summary.operations_per_second =
      static_cast<double>(sample.operations() - rank.earlier->operations()) / interval;
  summary.waiting_fraction =
      std::clamp((sample.waited() - rank.earlier->waited()) / interval, 0.0, 1.0);
  return summary;
}

std::optional<int> find_straggler(std::span<const RankSamples> ranks) {
  std::multimap<double, int> rank_by_waiting;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const RankSummary summary = summarize(ranks[rank]);
    if (summary.waiting_fraction && summary.state != "joined") {
      rank_by_waiting.emplace(*summary.waiting_fraction, rank);
    }
  }
  if (rank_by_waiting.size() < 2) return std::nullopt;
  const auto [lowest, straggler] = *rank_by_waiting.begin();
  const double median = std::next(rank_by_waiting.begin(), std::ssize(rank_by_waiting) / 2)->first;
  return median - lowest < kMinStragglerGap ? std::nullopt : std::optional(straggler);
}

double longest_wait(std::span<const RankSamples> ranks) {
  double longest = 0;
  for (const RankSamples& rank : ranks) {
    // A stopped rank cannot say that its call has ended, and waits for nobody.
    if (rank.latest && !rank.latest->stopped()) longest = std::max(longest, wait_of(rank));
  }
  return longest;
}

std::string stall_report(std::span<const RankSamples> ranks, const Placement& placement) {
  if (longest_wait(ranks) <= 0) return {};
  if (std::string report = torch_stall_report(ranks, placement, longest_wait(ranks) / 2);
      !report.empty()) {
    return report;
  }
  const Stall stall = main_stall(ranks);
  std::vector<int> waiting;
  double waited = 0;
  bool in_nccl = false;
  MissingRanks missing;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::optional<WorkerSample>& sample = ranks[rank].latest;
    if (sample && stall.awaited_by(*sample) && !sample->stopped() &&
        !stall.waits_for(Operation::OWN_GPU, *sample)) {
      waiting.push_back(rank);
      in_nccl = in_nccl || stall.waits_for(Operation::NCCL, *sample);
      waited = std::max(waited, wait_of(ranks[rank]));
    } else if (sample && (stall.needs(*sample) || stall.awaited_by(*sample))) {
      missing.add(rank, ranks[rank], stall);
    }
  }
  // An unsampled rank's process sets are unknown, so it is blamed for a subset's stall only last.
  const bool suspect_unsampled = stall.set == 0 || missing.ranks.empty();
  for (int rank = 0; suspect_unsampled && rank < std::ssize(ranks); ++rank) {
    if (!ranks[rank].latest) missing.add(rank, ranks[rank], stall);
  }

  std::string report = stall.name.empty() ? "init()" : in_quotes(stall.name);
  report += waiting.empty() ? " waits"
                            : cat(" has waited ", seconds_text(waited), " on ",
                                  describe_ranks(waiting, placement));
  if (missing.groups.empty() && in_nccl) {
    report += ". All its ranks' GPUs have reached it, so NCCL or its network is slow or broken.";
  } else if (missing.groups.empty()) {
    report += ". All its ranks have reached it, so the network between them is slow or broken.";
  } else {
    report += " for" + missing.groups.lines(placement);
  }
  if (missing.other_names) {
    report +=
        "\nThe ranks wait under different names, which never match. Check that they take the same "
        "branches, and that unnamed operations come in the same order.";
  }
  std::vector<int> order = missing.ranks;
  order.insert(order.end(), waiting.begin(), waiting.end());
  return report + stack_section(ranks, order, placement);
}

}  // namespace hvd
