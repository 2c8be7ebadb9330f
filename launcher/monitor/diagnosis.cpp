#include "launcher/monitor/diagnosis.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

using pb::WorkerSample;
using Operation = WorkerSample::Operation;

// A rank whose operation has been in flight this long is no longer just passing through it.
constexpr double kWaitingAfter = 1;
constexpr double kStragglerLead = 0.25;
constexpr size_t kMaxGroups = 6;
constexpr size_t kMaxFrames = 10;

bool has_joined(const WorkerSample& seen) {
  return std::ranges::any_of(seen.pending(), [](auto& op) { return op.name() == "join"; });
}

// Null if nothing but a join is in flight: that is meant to wait.
const Operation* oldest_pending(const WorkerSample& seen) {
  const auto found =
      std::ranges::find_if(seen.pending(), [](auto& op) { return op.name() != "join"; });
  return found == seen.pending().end() ? nullptr : &*found;
}

double wait_of(const RankSamples& rank) {
  if (!rank.latest) return 0;
  if (rank.latest->phase() == WorkerSample::IN_INIT) return rank.latest->phase_age();
  const Operation* oldest = oldest_pending(*rank.latest);
  return oldest != nullptr ? oldest->age() : 0;
}

std::string whole(double seconds) {
  return cat(std::lround(seconds), " s");
}

// "rank 2 on a", "ranks 0-3, 7 on a, b".
std::string describe(const std::vector<int>& ranks, const Placement& placement) {
  std::vector<std::string> runs;
  std::vector<std::string> hosts;
  std::set<int> seen;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? cat(ranks[first]) : cat(ranks[first], '-', ranks[last]));
  }
  for (const int rank : ranks) {
    const int host = placement.seats[rank].host;
    if (seen.insert(host).second) hosts.push_back(placement.host_names[host]);
  }
  return cat(ranks.size() == 1 ? "rank " : "ranks ", some_of(runs), " on ", some_of(hosts));
}

// Ranks of which the same can be said, in order of first appearance.
class Groups {
 public:
  // `detail` is the first member's, such as a time, and does not tell groups apart.
  void add(int rank, const std::string& text, const std::string& detail = "") {
    const auto [entry, is_new] = index_.emplace(text, groups_.size());
    if (is_new) groups_.push_back({text + detail, {}});
    groups_[entry->second].ranks.push_back(rank);
  }

  [[nodiscard]] bool empty() const { return groups_.empty(); }

  [[nodiscard]] std::string lines(const Placement& placement) {
    std::string text;
    for (Group& group : std::span(groups_).first(std::min(groups_.size(), kMaxGroups))) {
      std::ranges::sort(group.ranks);
      text += cat("\n  ", describe(group.ranks, placement), ':', group.text);
    }
    if (groups_.size() > kMaxGroups) text += cat("\n  and ", groups_.size() - kMaxGroups, " more");
    return text;
  }

 private:
  struct Group {
    std::string text;
    std::vector<int> ranks;
  };
  std::vector<Group> groups_;
  std::map<std::string, size_t> index_;
};

// What the job is stuck on: an operation, or init if the name is empty.
struct Subject {
  uint64_t set = 0;
  std::string name;

  auto operator<=>(const Subject&) const = default;

  [[nodiscard]] bool is(const Operation& op) const { return op.set() == set && op.name() == name; }
  [[nodiscard]] bool awaited_by(const WorkerSample& seen) const {
    if (name.empty()) return seen.phase() == WorkerSample::IN_INIT;
    return std::ranges::any_of(seen.pending(), [this](auto& op) { return is(op); });
  }
  // A loop may have queued the same name several times, and the oldest is the one that counts.
  [[nodiscard]] bool waits_for(Operation::Wait what, const WorkerSample& seen) const {
    const auto oldest = std::ranges::find_if(seen.pending(), [this](auto& op) { return is(op); });
    return oldest != seen.pending().end() && oldest->waits_for() == what;
  }
  [[nodiscard]] bool needs(const WorkerSample& seen) const {
    // A rank that has joined need not submit anything, but must still take part.
    if (set == 0) return name.empty() || !has_joined(seen) || seen.stopped();
    return std::ranges::find(seen.sets(), set) != seen.sets().end();
  }
};

// Of the long waits, the one that most ranks share: the others are then the odd ones out.
Subject main_subject(std::span<const RankSamples> ranks) {
  const double longest = longest_wait(ranks);
  std::map<Subject, int> waiters;
  for (const RankSamples& rank : ranks) {
    if (wait_of(rank) < longest / 2) continue;
    const Operation* oldest = oldest_pending(*rank.latest);
    ++waiters[oldest != nullptr ? Subject{oldest->set(), oldest->name()} : Subject{}];
  }
  return std::ranges::max_element(waiters, {}, [](auto& entry) { return entry.second; })->first;
}

struct Culprits {
  Groups groups;
  std::vector<int> ranks;
  bool other_names = false;

  void add(int rank, const RankSamples& sample, const Subject& subject) {
    ranks.push_back(rank);
    if (!sample.latest) return groups.add(rank, ' ' + sample.absence);
    const WorkerSample& seen = *sample.latest;
    std::string doing = " running";
    if (seen.phase() == WorkerSample::BEFORE_INIT) doing = " has not called init()";
    if (seen.phase() == WorkerSample::SHUT_DOWN) doing = " has shut down";
    if (seen.uninterruptible()) doing = " blocked in the kernel, as by a disk or file server";
    if (seen.stopped()) doing = " stopped by a signal or a debugger";

    const Operation* pending = oldest_pending(seen);
    if (pending != nullptr && subject.awaited_by(seen)) {
      const bool on_gpu = !seen.stopped() && subject.waits_for(Operation::OWN_GPU, seen);
      groups.add(rank, on_gpu ? " has submitted it, but its GPU is still busy with earlier work"
                              : doing + ", after submitting it");
    } else if (pending != nullptr) {
      other_names = other_names || (!seen.stopped() && pending->set() == subject.set);
      groups.add(rank,
                 cat(seen.stopped() ? doing + "," : "", " waiting for ", in_quotes(pending->name()),
                     pending->set() == subject.set ? " instead" : " in another process set"),
                 cat(", for ", whole(pending->age())));
    } else if (seen.recent().empty()) {
      groups.add(rank, doing + (seen.phase() == WorkerSample::RUNNING ? "; no operation yet" : ""));
    } else {
      groups.add(rank, cat(doing, "; last finished ", in_quotes(seen.recent(0).name())),
                 cat(' ', whole(seen.recent(0).age()), " ago"));
    }
  }
};

std::string indented_stack(const std::string& stack) {
  std::string text;
  std::vector<std::string> frames = split(trim(stack), '\n');
  // Our own calls below the one that the script made would crowd out the script's.
  const auto is_ours = [](const std::string& frame) {
    return contains(frame, "/horovod/common/_");
  };
  while (frames.size() > 1 && is_ours(frames[0]) && is_ours(frames[1]))
    frames.erase(frames.begin());
  for (size_t i = 0; i < std::min(frames.size(), kMaxFrames); ++i) text += "\n    " + frames[i];
  return frames.size() > kMaxFrames ? text + "\n    ..." : text;
}

}  // namespace

RankSummary summarize(const RankSamples& rank) {
  if (!rank.latest) return {rank.absence};
  const WorkerSample& seen = *rank.latest;
  RankSummary summary{wait_of(rank) >= kWaitingAfter ? "waiting" : "running"};
  if (has_joined(seen)) summary.state = "joined";
  if (seen.phase() == WorkerSample::BEFORE_INIT) summary.state = "starting";
  if (seen.phase() == WorkerSample::IN_INIT) summary.state = "in init";
  if (seen.phase() == WorkerSample::SHUT_DOWN) summary.state = "shut down";
  if (seen.stopped()) summary.state = "stopped";
  if (!seen.recent().empty()) summary.operation = seen.recent(0).name();
  if (!seen.pending().empty()) summary.operation = seen.pending(0).name();

  const double interval = rank.earlier ? seen.clock() - rank.earlier->clock() : 0;
  if (interval <= 0 || seen.phase() != WorkerSample::RUNNING) return summary;
  summary.operations_per_second =
      static_cast<double>(seen.operations() - rank.earlier->operations()) / interval;
  summary.waiting_share = std::clamp((seen.waited() - rank.earlier->waited()) / interval, 0.0, 1.0);
  return summary;
}

std::optional<int> find_straggler(std::span<const RankSamples> ranks) {
  std::vector<std::pair<double, int>> shares;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankSummary summary = summarize(ranks[rank]);
    if (summary.waiting_share && summary.state != "joined") {
      shares.emplace_back(*summary.waiting_share, static_cast<int>(rank));
    }
  }
  std::ranges::sort(shares);
  if (shares.size() < 2 || shares[shares.size() / 2].first - shares[0].first < kStragglerLead) {
    return std::nullopt;
  }
  return shares[0].second;
}

double longest_wait(std::span<const RankSamples> ranks) {
  double longest = 0;
  for (const RankSamples& rank : ranks) longest = std::max(longest, wait_of(rank));
  return longest;
}

std::string stall_report(std::span<const RankSamples> ranks, const Placement& placement) {
  if (longest_wait(ranks) <= 0) return {};
  const Subject subject = main_subject(ranks);
  std::vector<int> waiting;
  double waited = 0;
  bool in_nccl = false;
  Culprits culprits;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const std::optional<WorkerSample>& seen = ranks[rank].latest;
    if (seen && subject.awaited_by(*seen) && !seen->stopped() &&
        !subject.waits_for(Operation::OWN_GPU, *seen)) {
      waiting.push_back(rank);
      in_nccl = in_nccl || subject.waits_for(Operation::NCCL, *seen);
      waited = std::max(waited, wait_of(ranks[rank]));
    } else if (seen && (subject.needs(*seen) || subject.awaited_by(*seen))) {
      culprits.add(rank, ranks[rank], subject);
    }
  }
  // An unseen rank's process sets are unknown, so it is suspected of a subset's stall only last.
  const bool suspect_unseen = subject.set == 0 || culprits.ranks.empty();
  for (int rank = 0; suspect_unseen && rank < std::ssize(ranks); ++rank) {
    if (!ranks[rank].latest) culprits.add(rank, ranks[rank], subject);
  }

  std::string report = subject.name.empty() ? "init()" : in_quotes(subject.name);
  report += waiting.empty()
                ? " waits"
                : cat(" has waited ", whole(waited), " on ", describe(waiting, placement));
  if (culprits.groups.empty() && in_nccl) {
    report += ". All its ranks' GPUs have reached it, so NCCL or its network is slow or broken.";
  } else if (culprits.groups.empty()) {
    report += ". All its ranks have reached it, so the network between them is slow or broken.";
  } else {
    report += " for" + culprits.groups.lines(placement);
  }
  if (culprits.other_names) {
    report +=
        "\nThe ranks wait under different names, which never match. Check that they take the same "
        "branches, and that unnamed operations come in the same order.";
  }

  Groups stacks;
  for (const std::vector<int>* group : {&culprits.ranks, &waiting}) {
    for (const int rank : *group) {
      const std::optional<WorkerSample>& seen = ranks[rank].latest;
      if (seen && !seen->stack().empty()) stacks.add(rank, indented_stack(seen->stack()));
    }
  }
  if (!stacks.empty()) report += "\nPython stacks, innermost call first:" + stacks.lines(placement);
  return report;
}

}  // namespace hvd
