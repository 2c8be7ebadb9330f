#include "launcher/monitor/wait_graph.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/monitor/rank_groups.h"
#include "launcher/monitor/stack_view.h"
#include "launcher/monitor/torch_calls.h"

namespace hvd {
namespace {

using pb::WorkerSample;

constexpr size_t kMaxCycleLines = 8;

struct Wait {
  const TorchOperation* operation = nullptr;
  std::vector<int> ranks;
  double seconds = 0;
};

// A rank that a wait lacks.
struct Edge {
  int rank = 0;
  const TorchOperation* other_call = nullptr;  // What it has called in that turn instead.
};

class WaitGraph {
 public:
  WaitGraph(std::span<const RankSamples> ranks, const Placement& placement)
      : ranks_(ranks), placement_(placement), wait_of_(ranks.size()), job_rank_(ranks.size()) {
    std::iota(job_rank_.begin(), job_rank_.end(), 0);
    for (int rank = 0; rank < size(); ++rank) {
      if (!ranks_[rank].latest) continue;
      const WorkerSample& sample = *ranks_[rank].latest;
      if (sample.torch().size() == size() && sample.torch().rank() >= 0 &&
          sample.torch().rank() < size()) {
        job_rank_[sample.torch().rank()] = rank;
      }
      const auto oldest = std::ranges::find_if(sample.pending(), &TorchOperation::has_call);
      if (oldest == sample.pending().end() || sample.stopped()) continue;
      Wait& wait = waits_[key_of(*oldest, rank)];
      if (wait.operation == nullptr) wait.operation = &*oldest;
      wait.ranks.push_back(rank);
      wait.seconds = std::max(wait.seconds, oldest->age());
      if (!oldest->call().in_background()) wait_of_[rank] = &wait;
    }
  }

  std::string report(double min_seconds) {
    const Wait* const first = main_wait(min_seconds);
    if (first == nullptr) return "";
    follow(*first);
    std::string text =
        cat(describe_call(*first->operation), " has waited ", seconds_text(first->seconds), " on ",
            describe_ranks(first->ranks, placement_));
    if (!culprits_.empty()) {
      text += " for" + culprits_.lines(placement_);
      if (!links_.empty()) text += "\nby way of" + links_.lines(placement_);
    } else if (complete_ == nullptr) {
      text += ", because ranks wait for each other in a cycle:" + cycle(*first);
    } else {
      if (complete_ != first) text += " for" + links_.lines(placement_);
      text += cat(complete_ == first ? ". " : "\n", explain_complete());
    }
    std::vector<int> order = blamed_;
    order.insert(order.end(), linked_.begin(), linked_.end());
    order.insert(order.end(), first->ranks.begin(), first->ranks.end());
    return text + fallback_line() + stack_section(ranks_, order, placement_);
  }

  bool is_unexplained(double min_seconds) {
    const Wait* const first = main_wait(min_seconds);
    if (first != nullptr) follow(*first);
    return culprits_.empty() && complete_ != nullptr;
  }

 private:
  using Key = std::tuple<std::string, std::string, int>;

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] const WorkerSample& sample_of(int rank) const { return *ranks_[rank].latest; }

  // Groups of one name are told apart by their first member, and each transfer is a wait of its
  // own.
  static Key key_of(const TorchOperation& operation, int rank) {
    const pb::TorchCall& call = operation.call();
    const int first_member = call.members().empty() ? -1 : call.members(0);
    return {describe_call(operation), call.group(), is_transfer(operation) ? rank : first_member};
  }

  // Returns the long wait that most ranks share. Of two, the one that is further behind.
  [[nodiscard]] const Wait* main_wait(double min_seconds) const {
    const Wait* best = nullptr;
    for (const auto& [key, wait] : waits_) {
      if (wait.seconds < min_seconds) continue;
      if (best == nullptr || wait.ranks.size() > best->ranks.size() ||
          (wait.ranks.size() == best->ranks.size() && is_behind(wait, *best))) {
        best = &wait;
      }
    }
    return best;
  }

  [[nodiscard]] bool is_behind(const Wait& wait, const Wait& other) const {
    const WorkerSample& own = sample_of(wait.ranks[0]);
    const WorkerSample& others = sample_of(other.ranks[0]);
    if (!left_loop(own, others).place.empty()) return false;
    return !left_loop(others, own).place.empty() || wait.ranks[0] < other.ranks[0];
  }

  // Returns the ranks that the call needs. None is known if the script has made a world of its own.
  [[nodiscard]] std::vector<int> members_of(const Wait& wait) const {
    const pb::TorchCall& call = wait.operation->call();
    const int world = sample_of(wait.ranks[0]).torch().size();
    if (world != 0 && world != size()) return {};
    const auto& named =
        is_transfer(*wait.operation) && !call.peers().empty() ? call.peers() : call.members();
    if (named.empty()) return job_rank_;
    std::vector<int> members;
    for (const int rank : named) {
      if (rank >= 0 && rank < size()) members.push_back(job_rank_[rank]);
    }
    return members;
  }

  // Returns nothing if the rank has done its part.
  [[nodiscard]] std::optional<Edge> edge_to(int rank, const Wait& wait) const {
    const TorchOperation& awaited = *wait.operation;
    if (!ranks_[rank].latest || sample_of(rank).stopped()) return Edge{rank};
    const WorkerSample& sample = sample_of(rank);
    if (is_transfer(awaited)) {
      const Wait* const own = wait_of_[rank];
      const bool matches = own != nullptr && is_transfer(*own->operation) &&
                           own->operation->name()[0] != awaited.name()[0] &&
                           std::ranges::count(members_of(*own), wait.ranks[0]) > 0;
      return matches ? std::nullopt : std::optional(Edge{rank});
    }
    // After another number of inits, a rank is in another world, with groups of the same names.
    const int more_inits = sample.torch().inits() - sample_of(wait.ranks[0]).torch().inits();
    if (more_inits > 0 && awaited.name() == "init_process_group") return std::nullopt;
    if (more_inits != 0) return Edge{rank};
    bool is_ahead = false;
    for (const auto* operations : {&sample.pending(), &sample.recent()}) {
      for (const TorchOperation& own : *operations) {
        if (take_same_turn(own, awaited)) {
          return agree(own, awaited) ? std::nullopt : std::optional(Edge{rank, &own});
        }
        is_ahead = is_ahead || (awaited.call().sequence() != 0 &&
                                own.call().group() == awaited.call().group() &&
                                own.call().sequence() > awaited.call().sequence());
      }
    }
    return is_ahead ? std::nullopt : std::optional(Edge{rank});
  }

  [[nodiscard]] std::vector<Edge> edges_of(const Wait& wait) const {
    std::vector<Edge> edges;
    for (const int rank : members_of(wait)) {
      if (std::ranges::binary_search(wait.ranks, rank)) continue;
      if (const auto edge = edge_to(rank, wait)) edges.push_back(*edge);
    }
    return edges;
  }

  void follow(const Wait& first) {
    std::vector<const Wait*> queue{&first};
    std::set<const Wait*> queued{&first};
    std::set<int> seen;
    for (const int rank : first.ranks) {
      if (wait_of_[rank] != nullptr) seen.insert(rank);
    }
    for (size_t next = 0; next < queue.size(); ++next) {
      const Wait& wait = *queue[next];
      const std::vector<Edge> edges = edges_of(wait);
      if (edges.empty() && complete_ == nullptr) complete_ = &wait;
      for (const Edge& edge : edges) {
        const Wait* const own = wait_of_[edge.rank];
        const bool is_culprit = own == nullptr || edge.other_call != nullptr;
        if (!seen.insert(edge.rank).second) continue;
        is_culprit ? blame(edge, wait) : add_link(edge.rank);
        if (!is_culprit && queued.insert(own).second) queue.push_back(own);
      }
    }
  }

  [[nodiscard]] std::string waiting_text(int rank) const {
    return cat(": waits in ", describe_call(*wait_of_[rank]->operation),
               user_line(sample_of(rank)));
  }

  void add_link(int rank) {
    linked_.push_back(rank);
    links_.add(rank, waiting_text(rank));
  }

  void blame(const Edge& edge, const Wait& wait) {
    blamed_.push_back(edge.rank);
    if (!ranks_[edge.rank].latest)
      return culprits_.add(edge.rank, ": " + ranks_[edge.rank].absence);
    const WorkerSample& sample = sample_of(edge.rank);
    std::string text =
        edge.other_call == nullptr
            ? describe_activity(sample)
            : cat("made a different call, ", describe_call(*edge.other_call),
                  wait_of_[edge.rank] != nullptr ? "" : ", and has gone on", user_line(sample));
    const LeftLoop left = left_loop(sample, sample_of(wait.ranks[0]));
    if (!left.place.empty() && !sample.stopped() &&
        (!left.inside_another || edge.other_call != nullptr)) {
      text += cat("; it is past the loop at ", left.place, ", as if it ran out of batches");
    }
    const bool has_history =
        edge.other_call == nullptr && !sample.recent().empty() && sample.recent(0).has_call();
    if (!has_history) return culprits_.add(edge.rank, ": " + text);
    const TorchOperation& last = sample.recent(0);
    culprits_.add(edge.rank,
                  cat(": ", text, "; last called ", last.name(), " #", last.call().sequence()),
                  cat(", ", seconds_text(last.age()), " ago"));
  }

  // Every wait that can be reached has an edge, and each edge leads to a rank that waits.
  [[nodiscard]] std::string cycle(const Wait& first) const {
    std::vector<int> path;
    std::map<int, size_t> position;
    int rank = first.ranks[0];
    for (const Wait* wait = &first;
         wait != nullptr && position.emplace(rank, path.size()).second;) {
      path.push_back(rank);
      rank = edges_of(*wait).front().rank;
      wait = wait_of_[rank];
    }
    path.push_back(rank);
    std::string text;
    const size_t begin = position.contains(rank) ? position.at(rank) : 0;
    for (size_t i = begin; i + 1 < path.size(); ++i) {
      if (i == begin + kMaxCycleLines) return cat(text, "\n  and ", path.size() - 1 - i, " more");
      const Wait& wait = wait_of_[path[i]] != nullptr ? *wait_of_[path[i]] : first;
      text += cat("\n  ", placement_.describe(path[i]), ": waits for rank ", path[i + 1], " in ",
                  describe_call(*wait.operation), user_line(sample_of(path[i])));
    }
    return text;
  }

  [[nodiscard]] std::string explain_complete() const {
    if (members_of(*complete_).empty()) {
      return "The script's world is not the job's, so its ranks cannot be followed.";
    }
    if (is_transfer(*complete_->operation)) {
      return "Both ends have reached it, so their tags or groups differ, or the network between "
             "them is slow or broken.";
    }
    if (complete_->operation->name() == "init_process_group") {
      return "All ranks have reached it, so they disagree on the world size or the address, or "
             "cannot reach that.";
    }
    return "All its ranks have reached it, so their arguments differ, their GPUs are busy with "
           "earlier work, or the network is slow or broken.";
  }

  [[nodiscard]] std::string fallback_line() const {
    for (const RankSamples& rank : ranks_) {
      if (!rank.latest || rank.latest->torch().fallback().empty()) continue;
      return cat('\n', rank.latest->torch().fallback(),
                 ", so this report rests on the stacks alone.");
    }
    return "";
  }

  std::span<const RankSamples> ranks_;
  const Placement& placement_;
  std::map<Key, Wait> waits_;
  std::vector<const Wait*> wait_of_;  // By rank. It is null unless the rank is held up by its call.
  std::vector<int> job_rank_;         // By the rank in PyTorch's default group.
  RankGroups culprits_;
  RankGroups links_;
  std::vector<int> blamed_;
  std::vector<int> linked_;
  const Wait* complete_ = nullptr;  // A wait that lacks nobody.
};

}  // namespace

std::string torch_stall_report(std::span<const RankSamples> ranks, const Placement& placement,
                               double min_seconds) {
  return WaitGraph(ranks, placement).report(min_seconds);
}

bool is_torch_stall_unexplained(std::span<const RankSamples> ranks, const Placement& placement,
                                double min_seconds) {
  return WaitGraph(ranks, placement).is_unexplained(min_seconds);
}

}  // namespace hvd
