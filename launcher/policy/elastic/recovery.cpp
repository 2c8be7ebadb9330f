// How ElasticPolicy judges a reset: what is to blame for it, and whether the job goes on.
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
  if (progressed) outage_ = {};
  if (!all_intact) find_faulty_hosts(survivors, now);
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

// Living ranks may have lost each other, as when the network between their hosts is down.
void ElasticPolicy::find_faulty_hosts(const Workers& survivors, Seconds now) {
  const bool is_network = !rendezvous_.broken_links.empty();
  if (!is_network && !failures_.empty()) return;
  const std::set<BrokenLink>& links = is_network ? rendezvous_.broken_links : reset_.lost_peers;
  outage_.links.insert(links.begin(), links.end());
  HostStanding standing{.with_state = hosts_with_state(survivors), .suspects = once_cut_off_};
  for (int host = 0; host < hosts_.size(); ++host) {
    if (hosts_.slots(host) == 0) standing.suspects.insert(host);
  }
  std::optional<Partition> partition;
  if (!links.empty()) partition = find_partition(outage_.links, generation_.placement, standing);
  if (!partition) {
    if (is_network) return add_cause(rendezvous_.network_failure);
    return add_cause(reset_.stall_deadline != kNever ? "the ranks stalled"
                     : rendezvous_.blames.empty()    ? "the ranks initialised again"
                                                     : "ranks lost touch with each other");
  }
  // To the ranks, a host that is lost looks like a failed network. It has been dealt with.
  std::erase_if(partition->cut_off, [&](int host) {
    return std::ranges::count(survivors, host, &WorkerState::host) == 0;
  });
  if (partition->cut_off.empty()) return;
  std::vector<std::string> names;
  for (const int host : partition->cut_off) names.push_back(hosts_.name(host));
  if (is_network) add_cause(rendezvous_.network_failure);
  add_cause("ranks lost touch with " + some_of(names));
  outage_.since = std::min(outage_.since, now);
  // Hosts would otherwise come back to fail for ever.
  if (std::ranges::includes(outage_.dropped, partition->cut_off) &&
      now >= outage_.since + options_.timeout) {
    return fail_with_root_cause(
        cat("the job has made no commit in ", options_.timeout.count(), " s"), now);
  }
  drop(*partition, now);
}

// A guess gets another try with the same hosts. That costs the failure timeout, so it is the last.
void ElasticPolicy::drop(const Partition& partition, Seconds now) {
  const bool is_network = !rendezvous_.broken_links.empty();
  const bool is_known = is_network && (partition.is_certain ||
                                       std::ranges::includes(once_cut_off_, partition.cut_off));
  for (const int host : partition.cut_off) {
    if (hosts_.slots(host) == 0) continue;
    if (!is_known && !outage_.retried && !hosts_.count_failure(host, now)) continue;
    if (is_network) {
      const bool is_needed = !can_spare(host);
      effects_.warn(cat(describe_cut_off({host}, generation_.placement), ", so it is ",
                        hosts_.lose(host, is_needed, now)));
      once_cut_off_.insert(host);
    } else {
      blacklist_if_spare(host, now);
    }
  }
  for (const int host : partition.cut_off) {
    if (hosts_.slots(host) == 0) reset_.cut_off.insert(host);
  }
  outage_.dropped.insert(reset_.cut_off.begin(), reset_.cut_off.end());
  outage_.retried = reset_.cut_off.empty();
  reset_.host_fault |= !outage_.retried;
}

}  // namespace hvd
