#include "launcher/job/elastic_supervisor.h"

#include <random>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/hosts/expectations.h"
#include "launcher/job/resolve.h"
#include "launcher/output/log.h"
#include "launcher/policy/job.h"
#include "launcher/policy/worker_environment.h"

namespace hvd::elastic {
namespace {

// A pass of decisions looks at every worker and host. A rest in proportion to them keeps the
// passes a small share of the launcher's time, however many events come.
constexpr Time kRestForEach{20e-6};

JobSpec without_hosts(JobSpec spec) {
  spec.hosts = std::vector<Host>();
  return spec;
}

std::optional<Time> stall_shutdown_time(const JobSpec& spec) {
  Environment variables = job_variables(spec, {});
  variables.merge(current_environment());
  const auto seconds = parse_real(value_of(variables, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"));
  const bool disabled = parse_integer(value_of(variables, "HOROVOD_STALL_CHECK_DISABLE")) > 0;
  return seconds > 0 && !disabled ? std::optional(Time(*seconds)) : std::nullopt;
}

Membership::Rules rules_of(const JobSpec& spec) {
  const JobSpec::Elastic& elastic = spec.elastic;
  return {.np = spec.np.value(),
          .min_np = elastic.min_np.value(),
          .max_np = elastic.max_np.value_or(kMaxRanks),
          .reset_limit = elastic.reset_limit,
          .timeout = Time(elastic.timeout),
          .patience = stall_shutdown_time(spec).value_or(Time(elastic.timeout)),
          .grace_period = Time(spec.grace_period),
          .hosts = {elastic.discovery_script.empty(), elastic.cooldown, std::random_device()()}};
}

}  // namespace

Supervisor::Supervisor(const Surroundings& around, Cluster& cluster, std::optional<Call> call,
                       std::function<void(const Placement&)> on_start)
    : hvd::Supervisor(around, cluster, std::move(call)),
      on_start_(std::move(on_start)),
      expected_(read_expectations(spec_)),
      without_hosts_(without_hosts(spec_)),
      membership_(rules_of(spec_), *this, now()),
      routes_(
          loop_, spec_, cluster,
          {.on_found = [this](int host, Environment own) { set_defaults(host, std::move(own)); },
           .warn = [this](const std::string& text) { note_warning(text); }}),
      timer_(loop_) {}

Outcome Supervisor::run() {
  const auto list = [this](std::vector<Host> hosts) {
    for (Host& host : hosts) host.slots = host.slots ? host.slots : spec_.slots_per_host;
    membership_.roster().list(hosts);
    decide_soon();
  };
  list(spec_.hosts);
  if (!spec_.elastic.discovery_script.empty()) {
    discovery_.emplace(loop_, spec_.elastic.discovery_script, Time(spec_.connect.start_timeout),
                       Discovery::Handlers{list, [this](const std::string& text) { warn(text); }});
  }
  await_workers();
  discovery_.reset();
  conclude(membership_.outcome().interrupted);

  Outcome outcome = membership_.outcome();
  if (call_) call_->publish(membership_.generation().workers);
  if (const auto culprit = membership_.culprit()) {
    outcome.evidence = evidence(*culprit, outcome.rank ? cat("rank ", *outcome.rank) : "a worker");
    // Before the first generation, a worker goes by the rank that it was started as.
    const std::vector<int>& workers = membership_.generation().workers;
    const auto place = std::ranges::find(workers, *culprit);
    if (place != workers.end()) outcome.rank = place - workers.begin();
  }
  return outcome;
}

void Supervisor::interrupt(int signal, const std::string& report) {
  if (over()) return;
  membership_.interrupted(signal, report, now());
  decide_soon();
}

void Supervisor::kill() {
  membership_.kill(now());
  decide_soon();
}

// Not later and later while events keep coming.
void Supervisor::decide_soon() {
  if (!std::exchange(deciding_soon_, true)) decide_at(now());
}

void Supervisor::decide_at(Time when) {
  if (when == kNever) return timer_.cancel();
  timer_.start(std::max(when, rested_) - now(), [this] {
    deciding_soon_ = false;
    const Time next = membership_.tick(now());
    rested_ =
        now() + kRestForEach * (std::ssize(membership_.workers()) + membership_.roster().size());
    if (!deciding_soon_) decide_at(next);
  });
}

void Supervisor::on_event(int host, const pb::Event& event) {
  if (event.has_probed()) routes_.take_answer(host, event.probed());
  event.has_prepared() ? on_prepared(host) : hvd::Supervisor::on_event(host, event);
  decide_soon();
}

void Supervisor::on_prepared(int host) {
  if (const auto problem = objection(host)) {
    cluster_.hang_up(host);
    return membership_.host_lost(host, *problem, now());
  }
  if (over()) return cluster_.hang_up(host);
  const pb::Prepared& report = cluster_.report(host);
  for (const pb::Problem& problem : report.problems()) {
    log_warning(cat(cluster_.address(host).name, ": ", with_fix(problem.text(), problem.fix())));
  }
  open_host(host);
  const int slots = std::max(report.gpus(), 1);
  // A standing agent has given the job only what it claimed.
  const int most = spec_.connect.via == Via::agent ? cluster_.address(host).slots.value_or(slots)
                                                   : kMaxRanksPerHost;
  membership_.roster().ready(host, slots, most);
}

std::optional<Roster::Problem> Supervisor::objection(int host) const {
  const pb::Prepared& report = cluster_.report(host);
  for (const pb::Problem& problem : report.problems()) {
    if (problem.status() != 0) return {{with_fix(problem.text(), problem.fix()), problem.status()}};
  }
  if (!expected_) return std::nullopt;
  std::vector<std::string> differences;
  for (const Difference& one : find_differences(*expected_, installed_on(report))) {
    differences.push_back(cat(one.package, " is ", one.found, " instead of ", one.expected));
  }
  if (differences.empty()) return std::nullopt;
  return {{cat("its software differs from ", spec_.software.expect, ": ", some_of(differences)),
           kLauncherStatus}};
}

void Supervisor::on_rendezvous(const pb::Rendezvous& step) {
  const int id = step.worker();
  const uint64_t connection = step.connection();
  if (step.has_joined()) {
    membership_.joined(id, connection, {step.joined().commit(), step.joined().intact()}, now());
  }
  if (step.has_contributed()) membership_.contributed(id, connection, step.contributed(), now());
  if (step.has_lost_peer()) membership_.lost_peer(id, connection, step.lost_peer());
  if (step.has_withdrew()) membership_.withdrew(id, connection);
  if (step.has_returning()) membership_.returning(id, connection);
  if (step.stalled().fatal()) membership_.stall_shutdown(id, connection, now());
  if (step.has_stuck()) membership_.stuck(id, step.stuck(), now());
  if (step.has_fatal()) membership_.fatal(id, step.fatal(), now());
}

void Supervisor::on_exit(int worker, ExitStatus status, bool after_oom_kill) {
  membership_.exited(worker, status, after_oom_kill ? oom_explanation(status) : "", now());
  decide_soon();
}

void Supervisor::on_agent_signalled(int host, int /*signal*/) {
  membership_.roster().drain(host, now());
}

void Supervisor::on_finished(int host) {
  routes_.forget(host);
  membership_.roster().disconnected(host, {}, now());
  decide_soon();
}

void Supervisor::on_lost(int host, const std::string& why) {
  hvd::Supervisor::on_lost(host, why);
  routes_.forget(host);
  if (!over()) membership_.host_lost(host, {why}, now());
  decide_soon();
}

void Supervisor::reach(int host, const Host& address) {
  pb::Prepare extras;
  extras.set_list_packages(expected_.has_value());
  extras.set_listen(may_have_several_hosts(spec_));
  try {
    cluster_.recruit(host, resolve_recruit(without_hosts_, address, current_environment()), extras);
  } catch (const Error& error) {
    // Bad credentials should stop a launch. Ones that expire should not stop a job that runs.
    if (on_start_) throw;
    loop_.post(while_alive([this, host, why = std::string(error.what())] { on_lost(host, why); }));
  }
}

void Supervisor::start(const Generation& forecast, int first) {
  if (on_start_) {
    std::exchange(on_start_, nullptr)(forecast.placement);
    set_ranks(forecast.placement, forecast.workers);
  }
  output_.open_files(forecast.placement.size());
  std::vector<int> starting;
  for (int host = 0; host < std::ssize(forecast.placement.ranks_on); ++host) {
    const std::vector<int>& ranks = forecast.placement.ranks_on[host];
    const std::span fresh(std::ranges::lower_bound(ranks, first), ranks.end());
    if (fresh.empty()) continue;
    const int sharers =
        std::min(membership_.roster().slots(host), spec_.elastic.max_np.value_or(kMaxRanks));
    start_workers(forecast.placement, fresh, forecast.workers, sharers);
    starting.push_back(host);
  }
  routes_.find(starting);
}

void Supervisor::assign(const Generation& generation) {
  frames::Assignment common = assignment(generation.placement, generation.number);
  common.elastic = true;
  common.synchronise = generation.synchronise;
  common.commit = generation.commit;
  deliverer_.to_all(generation.placement, connections(), common);
  recorder_.set_ranks(generation.placement);
  set_ranks(generation.placement, generation.workers);
}

void Supervisor::gather(std::vector<std::string> by_rank) {
  deliverer_.to_all(membership_.generation().placement, connections(),
                    frames::Gathered{std::move(by_rank)});
}

void Supervisor::send(const Worker& worker, const frames::Frame& frame) {
  deliverer_.to_one(worker.host, worker.connection, frame);
}

void Supervisor::tell(const std::string& kind, const std::string& text) {
  log_notice(text);
  recorder_.note(kind, text);
}

std::vector<uint64_t> Supervisor::connections() const {
  std::vector<uint64_t> all;
  for (const int id : membership_.generation().workers) {
    const auto worker = membership_.workers().find(id);
    all.push_back(worker != membership_.workers().end() ? worker->second.connection : 0);
  }
  return all;
}

}  // namespace hvd::elastic
