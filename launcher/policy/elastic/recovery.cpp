// How ElasticPolicy judges a reset: what is to blame for it, and whether the job goes on.
#include <tuple>
#include <utility>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/policy/elastic/elastic_policy.h"

namespace hvd {
namespace {

std::set<int> hosts_with_state(const std::vector<WorkerState*>& workers) {
  std::set<int> hosts;
  for (const WorkerState* worker : workers) {
    if (commit_of(worker) > 0) hosts.insert(worker->host);
  }
  return hosts;
}

}  // namespace

// Returns whether the job may go on. All surviving members have joined again by now.
bool ElasticPolicy::may_recover(const Workers& survivors, Seconds now) {
  const uint64_t newest =
      survivors.empty() ? 0 : commit_of(std::ranges::max(survivors, {}, commit_of));
  if (survivors.empty() || (newest == 0 && generation_.commit > 0)) {
    fail_with_root_cause("no worker with the job's state is left", now);
    return false;
  }
  if (std::exchange(reset_.assessed, true)) return true;
  reset_.explained = false;
  const bool all_intact = std::ranges::all_of(
      survivors, [](const WorkerState* worker) { return worker->commit_state.intact; });
  // Synchronising counts as a commit, but it is no progress.
  const bool progressed = newest > generation_.commit + 1;
  if (progressed) partition_ = {};
  if (!all_intact && failures_.empty()) find_faulty_host(survivors, now);
  if (progressed) {
    resets_without_progress_ = 0;
  } else if (!all_intact && !reset_.host_fault &&
             ++resets_without_progress_ == kMaxResetsWithoutProgress) {
    fail_with_root_cause(
        cat("the job has failed ", resets_without_progress_, " times without a commit"), now);
  }
  if (options_.reset_limit && std::cmp_greater(generation_.number, *options_.reset_limit)) {
    fail_with_root_cause(
        cat("the limit of ", counted(*options_.reset_limit, "reset"), " is used up"), now);
  }
  return !is_ending();
}

// Nobody has died, but ranks have lost each other, as when the network between two hosts is down.
void ElasticPolicy::find_faulty_host(const Workers& survivors, Seconds now) {
  std::map<int, int> blames;
  for (const auto& [rank, peer] : rendezvous_.blames)
    ++blames[generation_.placement.slots[peer].host];
  if (blames.empty()) {
    return add_cause(reset_.stall_deadline != kNever ? "the ranks stalled"
                                                     : "the ranks initialised again");
  }
  // A host that is cut off blames the others, and may be the only one that has noticed. What gives
  // it away is that it is part of every link failure.
  for (const auto& [from, to] : reset_.link_failures) {
    blames.try_emplace(from);
    partition_.unreachable[from].insert(to);
    partition_.unreachable[to].insert(from);
  }
  const std::set<int> holders = hosts_with_state(survivors);
  const auto is_dispensable = [&](int host) { return holders != std::set{host}; };
  // The keys are in order of weight. Of equal hosts, the one that was listed last is blamed.
  const auto by_suspicion = [&](const auto& entry) {
    const auto& [host, count] = entry;
    return std::tuple(is_dispensable(host), hosts_.slots(host) == 0,
                      partition_.unreachable[host].size(), count, host);
  };
  const int host = std::ranges::max_element(blames, {}, by_suspicion)->first;
  const std::string& failure = rendezvous_.network_failure;
  add_cause(
      cat(failure, failure.empty() ? "" : ", so ", "ranks lost touch with ", hosts_.name(host)));
  partition_.since = std::min(partition_.since, now);
  // With a cooldown, hosts would come back to fail for ever.
  if (partition_.dropped.contains(host) && now >= partition_.since + options_.timeout) {
    return fail_with_root_cause(
        cat("the job has made no commit in ", options_.timeout.count(), " s"), now);
  }
  // Each try costs the failure timeout, so the second in a row is the last.
  if (hosts_.count_failure(host, now) || partition_.retried) blacklist_if_spare(host, now);
  reset_.host_fault = hosts_.slots(host) == 0 && is_dispensable(host);
  partition_.retried = !reset_.host_fault;
  if (!reset_.host_fault) return;
  reset_.cut_off = host;
  partition_.dropped.insert(host);
}

}  // namespace hvd
