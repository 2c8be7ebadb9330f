#include "launcher/job/queueing.h"

#include <algorithm>

#include "common/text.h"
#include "launcher/hosts/waiting.h"
#include "launcher/job/discovery.h"
#include "launcher/job/resolve.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kRetryPause{1};
// The reason changes with every job that leaves a long queue.
constexpr Seconds kAnnouncementPause{10};

// Says why the job waits: the first reason at once, and the latest after each pause.
class Announcer {
 public:
  Announcer(EventLoop& loop, JobRecorder& recorder, Callback on_announced)
      : recorder_(recorder), on_announced_(std::move(on_announced)), pause_(loop) {}

  void set_reason(const std::string& why) {
    reason_ = why;
    if (!is_pausing_) announce();
  }
  [[nodiscard]] bool has_announced() const { return !announced_.empty(); }

 private:
  void announce() {
    is_pausing_ = reason_ != announced_;
    if (!is_pausing_) return;
    recorder_.waiting(announced_ = reason_);
    on_announced_();
    pause_.start(kAnnouncementPause, [this] { announce(); });
  }

  JobRecorder& recorder_;
  Callback on_announced_;
  Timer pause_;
  std::string reason_;
  std::string announced_;
  bool is_pausing_ = false;
};

}  // namespace

Queueing::Queueing(EventLoop& loop, const JobSpec& spec, JobRecorder& recorder,
                   HostPool& idle_agents, Callback on_waiting)
    : loop_(loop),
      spec_(spec),
      recorder_(recorder),
      idle_agents_(idle_agents),
      on_waiting_(std::move(on_waiting)) {}

bool Queueing::await_slots(const HostPool::Resumption& resumption) {
  dismiss_idle_agents();
  Announcer announcer(loop_, recorder_, on_waiting_);
  std::vector<Host> hosts = spec_.hosts;
  bool hosts_have_changed = false;  // Since the job began to join the queues.
  bool has_queued = false;          // The same.
  const auto rejoin_for_other_hosts = [&] {
    if (!hosts_have_changed || !place_.is_waiting) return;
    place_.lost = "the discovery script lists other hosts";
  };
  place_.on_waiting = [&](const std::string& why) {
    was_accepted_ = has_queued = true;
    announcer.set_reason(why);
    rejoin_for_other_hosts();
  };
  std::optional<Discovery> discovery;
  if (const std::string& script = spec_.elastic.discovery_script; !script.empty()) {
    const Seconds limit(spec_.connect.start_timeout);
    hosts = discover_once(loop_, script, limit);
    const auto on_hosts = [&](const std::vector<Host>& listed) {
      if (std::ranges::is_permutation(std::exchange(hosts, listed), listed)) return;
      hosts_have_changed = true;
      rejoin_for_other_hosts();
    };
    discovery.emplace(loop_, script, limit, Discovery::Handlers{on_hosts, log_warning}, true);
  }
  const bool is_elastic = spec_.elastic.wanted();
  const double limit = is_elastic ? spec_.elastic.timeout : spec_.reboot_timeout;
  for (auto last_queued = Clock::now();;) {
    hosts_have_changed = has_queued = false;
    try {
      if (reserve(reserving_spec(hosts), resumption)) break;
      last_queued = Clock::now();
      log_progress("joining the queue again: " + place_.lost);
      if (was_accepted_) continue;
    } catch (LaunchError& error) {
      // A job that may have waited for hours should survive the restart of an agent.
      if (error.outcome.interrupted || (!was_accepted_ && !discovery)) throw;
      if (has_queued) last_queued = Clock::now();
      place_.has_lost_agent |= was_accepted_;
      const std::string why = cat(limit, " s (--", is_elastic ? "elastic" : "reboot", "-timeout)");
      if (Clock::now() - last_queued >= Seconds(limit)) {
        error.outcome.report += "; the job has waited " + why;
        throw;
      }
      announcer.set_reason(
          cat("waiting for its hosts for up to ", why, ": ", error.outcome.report));
    }
    run_at_most(loop_, kRetryPause, [] { return false; });
  }
  was_accepted_ = true;
  return announcer.has_announced();
}

void Queueing::dismiss_idle_agents() {
  idle_agents_.dismiss_all();
  loop_.run_until([this] {
    for (int host = 0; host < idle_agents_.size(); ++host) {
      if (idle_agents_.connected(host)) return false;
    }
    return true;
  });
}

// The attempt prepares the agents again, so here they have nothing to check or to copy.
JobSpec Queueing::reserving_spec(const std::vector<Host>& hosts) const {
  JobSpec spec = spec_;
  spec.command.clear();
  spec.software = {};
  spec.workdir = "/";
  spec.sync = false;
  if (!spec.elastic.wanted()) return spec;
  // An attempt takes an idle agent only for the very host that it would have asked for.
  JobSpec without_hosts = spec;
  spec.hosts.clear();
  without_hosts.hosts.clear();
  for (Host host : hosts) {
    if (!host.slots) host.slots = spec.slots_per_host;
    const JobSpec single = resolve_added_host(without_hosts, host, current_environment());
    spec.hosts.push_back(single.hosts[0]);
    spec.connect = single.connect;
  }
  return spec;
}

// Returns false if the place is lost. The job keeps its ticket, and so its turn.
bool Queueing::reserve(const JobSpec& spec, const HostPool::Resumption& resumption) {
  place_.is_waiting = false;
  place_.lost.clear();
  if (spec.hosts.empty()) {
    throw LaunchError({kLauncherStatus, "the discovery script lists no host"});
  }
  HostPool pool(loop_, nullptr, &idle_agents_);
  pool.allow_resuming(spec, resumption);
  pool.use_queue(place_);
  pool.add(0, spec, {});
  spec.elastic.wanted() ? pool.wait() : pool.wait_or_throw();
  if (!place_.lost.empty()) return false;
  if (std::ssize(pool.unusable_hosts()) == pool.size()) pool.wait_or_throw();
  for (int host = 0; host < pool.size(); ++host) pool.keep(host);
  return true;
}

}  // namespace hvd
