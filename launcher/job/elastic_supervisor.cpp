#include "launcher/job/elastic_supervisor.h"

#include <random>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/hosts/requirement_check.h"
#include "launcher/job/resolve.h"
#include "launcher/output/log.h"
#include "launcher/policy/static_policy.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

// A pass of decisions looks at every worker and host. A rest in proportion to them keeps the
// passes a small share of the launcher's time, however many events come.
constexpr Seconds kPausePerEntry{20e-6};

JobSpec without_hosts(JobSpec spec) {
  spec.hosts = std::vector<Host>();
  return spec;
}

std::optional<Seconds> stall_shutdown_time(const JobSpec& spec) {
  Environment variables = job_variables(spec, {});
  variables.merge(current_environment());
  const auto seconds = parse_real(value_of(variables, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"));
  const bool disabled = parse_integer(value_of(variables, "HOROVOD_STALL_CHECK_DISABLE")) > 0;
  return seconds > 0 && !disabled ? std::optional(Seconds(*seconds)) : std::nullopt;
}

ElasticPolicy::Options rules_of(const JobSpec& spec) {
  const JobSpec::Elastic& elastic = spec.elastic;
  return {.np = spec.np.value(),
          .min_np = elastic.min_np.value(),
          .max_np = elastic.max_np.value_or(kMaxRanks),
          .reset_limit = elastic.reset_limit,
          .timeout = Seconds(elastic.timeout),
          .straggler_timeout = stall_shutdown_time(spec).value_or(Seconds(elastic.timeout)),
          .grace_period = Seconds(spec.grace_period),
          .hosts = {elastic.discovery_script.empty(), elastic.cooldown, std::random_device()()}};
}

}  // namespace

ElasticSupervisor::ElasticSupervisor(const JobContext& around, HostPool& pool,
                                     std::optional<RunFunction> call,
                                     std::function<void(const Placement&)> on_start)
    : Supervisor(around, pool, std::move(call)),
      on_start_(std::move(on_start)),
      expected_(read_required_packages(spec_)),
      without_hosts_(without_hosts(spec_)),
      policy_(rules_of(spec_), *this, now()),
      routes_(
          loop_, spec_, pool,
          {.on_found = [this](int host, Environment own) { set_defaults(host, std::move(own)); },
           .warn = [this](const std::string& text) { note_warning(text); }}),
      timer_(loop_) {}

Outcome ElasticSupervisor::run() {
  const auto list = [this](std::vector<Host> hosts) {
    for (Host& host : hosts) host.slots = host.slots ? host.slots : spec_.slots_per_host;
    policy_.hosts().list(hosts);
    decide_soon();
  };
  list(spec_.hosts);
  if (!spec_.elastic.discovery_script.empty()) {
    discovery_.emplace(loop_, spec_.elastic.discovery_script, Seconds(spec_.connect.start_timeout),
                       Discovery::Handlers{list, [this](const std::string& text) { warn(text); }});
  }
  await_workers();
  discovery_.reset();
  conclude(policy_.outcome().interrupted);

  Outcome outcome = policy_.outcome();
  if (function_) function_->publish(policy_.generation().workers);
  if (const auto culprit = policy_.culprit()) {
    outcome.evidence = evidence(*culprit, outcome.rank ? cat("rank ", *outcome.rank) : "a worker");
    // Before the first generation, a worker goes by the rank that it was started as.
    const std::vector<int>& workers = policy_.generation().workers;
    const auto place = std::ranges::find(workers, *culprit);
    if (place != workers.end()) outcome.rank = place - workers.begin();
  }
  return outcome;
}

void ElasticSupervisor::interrupt(int signal, const std::string& report) {
  if (over()) return;
  policy_.interrupted(signal, report, now());
  decide_soon();
}

void ElasticSupervisor::kill() {
  policy_.kill(now());
  decide_soon();
}

// Not later and later while events keep coming.
void ElasticSupervisor::decide_soon() {
  if (!std::exchange(deciding_soon_, true)) decide_at(now());
}

void ElasticSupervisor::decide_at(Seconds when) {
  if (when == kNever) return timer_.cancel();
  timer_.start(std::max(when, rested_) - now(), [this] {
    deciding_soon_ = false;
    const Seconds next = policy_.tick(now());
    rested_ = now() + kPausePerEntry * (std::ssize(policy_.workers()) + policy_.hosts().size());
    if (!deciding_soon_) decide_at(next);
  });
}

void ElasticSupervisor::on_event(int host, const pb::Event& event) {
  if (event.has_probed()) routes_.take_answer(host, event.probed());
  event.has_prepared() ? on_prepared(host) : Supervisor::on_event(host, event);
  decide_soon();
}

void ElasticSupervisor::on_prepared(int host) {
  if (const auto problem = objection(host)) {
    pool_.hang_up(host);
    return policy_.host_lost(host, *problem, now());
  }
  if (over()) return pool_.hang_up(host);
  const pb::Prepared& report = pool_.report(host);
  for (const pb::Problem& problem : report.problems()) {
    log_warning(cat(pool_.address(host).name, ": ", with_fix(problem.text(), problem.fix())));
  }
  open_host(host);
  const int slots = std::max(report.gpus(), 1);
  // A standing agent has given the job only what it claimed.
  const int most = spec_.connect.via == Via::agent ? pool_.address(host).slots.value_or(slots)
                                                   : kMaxRanksPerHost;
  policy_.hosts().ready(host, slots, most);
}

std::optional<HostTable::Problem> ElasticSupervisor::objection(int host) const {
  const pb::Prepared& report = pool_.report(host);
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

void ElasticSupervisor::on_rendezvous(const pb::Rendezvous& step) {
  const int id = step.worker();
  const uint64_t connection = step.connection();
  if (step.has_joined()) {
    policy_.joined(id, connection, {step.joined().commit(), step.joined().intact()}, now());
  }
  if (step.has_contributed()) policy_.contributed(id, connection, step.contributed(), now());
  if (step.has_lost_peer()) policy_.lost_peer(id, connection, step.lost_peer());
  if (step.has_withdrew()) policy_.withdrew(id, connection);
  if (step.has_returning()) policy_.returning(id, connection);
  if (step.stalled().fatal()) policy_.stall_shutdown(id, connection, now());
  if (step.has_stuck()) policy_.stuck(id, step.stuck(), now());
  if (step.has_fatal()) policy_.fatal(id, step.fatal(), now());
}

void ElasticSupervisor::on_exit(int worker, ExitStatus status, bool after_oom_kill) {
  policy_.exited(worker, status, after_oom_kill ? oom_explanation(status) : "", now());
  decide_soon();
}

void ElasticSupervisor::on_agent_signalled(int host, int /*signal*/) {
  policy_.hosts().drain(host, now());
}

void ElasticSupervisor::on_finished(int host) {
  routes_.forget(host);
  policy_.hosts().disconnected(host, {}, now());
  decide_soon();
}

void ElasticSupervisor::on_lost(int host, const std::string& why) {
  Supervisor::on_lost(host, why);
  routes_.forget(host);
  if (!over()) policy_.host_lost(host, {why}, now());
  decide_soon();
}

void ElasticSupervisor::reach(int host, const Host& address) {
  pb::Prepare extras;
  extras.set_list_packages(expected_.has_value());
  extras.set_listen(may_have_several_hosts(spec_));
  try {
    pool_.recruit(host, resolve_added_host(without_hosts_, address, current_environment()), extras);
  } catch (const Error& error) {
    // Bad credentials should stop a launch. Ones that expire should not stop a job that runs.
    if (on_start_) throw;
    loop_.post(while_alive([this, host, why = std::string(error.what())] { on_lost(host, why); }));
  }
}

void ElasticSupervisor::start(const Generation& forecast, int first) {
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
        std::min(policy_.hosts().slots(host), spec_.elastic.max_np.value_or(kMaxRanks));
    start_workers(forecast.placement, fresh, forecast.workers, sharers);
    starting.push_back(host);
  }
  routes_.find(starting);
}

void ElasticSupervisor::assign(const Generation& generation) {
  frames::Assignment common = assignment(generation.placement, generation.number);
  common.elastic = true;
  common.synchronise = generation.synchronise;
  common.commit = generation.commit;
  sender_.to_all(generation.placement, connections(), common);
  recorder_.set_ranks(generation.placement);
  set_ranks(generation.placement, generation.workers);
}

void ElasticSupervisor::gather(std::vector<std::string> by_rank) {
  sender_.to_all(policy_.generation().placement, connections(),
                 frames::Gathered{std::move(by_rank)});
}

void ElasticSupervisor::send(const WorkerState& worker, const frames::Frame& frame) {
  sender_.to_one(worker.host, worker.connection, frame);
}

void ElasticSupervisor::tell(const std::string& kind, const std::string& text) {
  log_notice(text);
  recorder_.note(kind, text);
}

std::vector<uint64_t> ElasticSupervisor::connections() const {
  std::vector<uint64_t> all;
  for (const int id : policy_.generation().workers) {
    const auto worker = policy_.workers().find(id);
    all.push_back(worker != policy_.workers().end() ? worker->second.connection : 0);
  }
  return all;
}

}  // namespace hvd
