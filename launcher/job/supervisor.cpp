#include "launcher/job/supervisor.h"

#include <numeric>
#include <random>

#include "common/random.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/text/values.h"
#include "launcher/job/policy_events.h"
#include "launcher/job/resolve.h"
#include "launcher/monitor/job_monitor.h"
#include "launcher/output/log.h"
#include "launcher/policy/elastic/restart_policy.h"
#include "launcher/policy/worker_environment.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// A tick looks at every worker and host. A pause in proportion to them keeps the ticks a small
// share of the launcher's time, however many events come.
constexpr Seconds kPausePerEntry{20e-6};
constexpr const char* kImplausible = "it speaks of a worker that is not its own";

std::optional<Seconds> stall_shutdown_time(const JobSpec& spec) {
  Environment variables = job_variables(spec, {});
  variables.merge(current_environment());
  const auto seconds = parse_real(value_of(variables, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"));
  const bool disabled = parse_integer(value_of(variables, "HOROVOD_STALL_CHECK_DISABLE")) > 0;
  return seconds > 0 && !disabled ? std::optional(Seconds(*seconds)) : std::nullopt;
}

ElasticPolicy::Options elastic_options(const JobSpec& spec) {
  const JobSpec::Elastic& elastic = spec.elastic;
  return {.np = spec.np.value(),
          .min_np = elastic.min_np.value(),
          .max_np = elastic.max_np.value_or(kMaxRanks),
          .reset_limit = elastic.reset_limit,
          .timeout = Seconds(elastic.timeout),
          .rejoin_timeout = stall_shutdown_time(spec).value_or(Seconds(elastic.timeout)),
          .grace_period = Seconds(spec.grace_period),
          .hosts = {.fixed = elastic.discovery_script.empty(),
                    .cooldown = elastic.cooldown,
                    .seed = std::random_device()()}};
}

}  // namespace

Supervisor::Supervisor(JobContext context)
    : context_(std::move(context)),
      spec_(context_.spec),
      requirements_(spec_),
      pool_(context_.loop, context_.nodes, &context_.idle_agents, &context_.snapshots),
      routes_(context_.loop, spec_, pool_,
              {.on_found = [this](int host) { workers_.start_waiting(host); },
               .warn = [this](const std::string& text) { warn(text); }}),
      burn_in_(context_.loop, spec_, pool_, context_.recorder, context_.burn_in,
               {.on_verdict = std::bind_front(&Supervisor::on_verdict, this),
                .busy_hosts = [this] { return busy_hosts(); }}),
      workers_(context_, pool_, routes_,
               [this](int worker, ExitStatus status, bool after_oom_kill) {
                 policy_->exited(worker, status, after_oom_kill, now());
                 tick_soon();
               }),
      sender_(pool_),
      breakpoints_(make_breakpoints()),
      traces_(context_.loop, pool_, std::bind_front(&WorkerGroup::label_of, &workers_)),
      secret_(random_bytes(frames::kSecretBytes)),
      clock_(context_.loop, [this] { return should_pause_clock(); }),
      scope_(context_.loop),
      tick_timer_(context_.loop),
      output_timeout_(context_.loop) {
  extras_.set_list_packages(requirements_.wanted());
  extras_.set_find_port(spec_.sets_torch_env());
  pool_.allow_resuming(spec_, context_.resumption);
}

void Supervisor::prepare() {
  if (spec_.elastic.wanted()) {
    make_elastic_policy();
    list_hosts(false);
  } else {
    prepare_static();
  }
  pool_.listen(*this);
}

// A problem on any host ends the launch before a worker starts anywhere.
void Supervisor::prepare_static() {
  pool_.add(0, spec_, extras_);
  pool_.wait_or_throw();
  pool_.log_warnings(0, pool_.size());
  requirements_.enforce(pool_);
  Placement placement = place(spec_, pool_.gpus());
  if (!placement.warning.empty()) log_warning(placement.warning);
  std::vector<int> used;
  std::set<int> local;
  for (int host = 0; host < pool_.size(); ++host) {
    placement.ranks_on[host].empty() ? pool_.hang_up(host) : used.push_back(host);
    if (pool_.is_local(host)) local.insert(host);
  }
  if (spec_.burn_in.enabled) {
    for (const int host : used) burn_in_.admit(host);
    context_.loop.run_until([this] { return burn_in_.is_idle(); });
    pool_.wait_or_throw();
  }
  routes_.find(used);
  pool_.wait_or_throw();
  policy_ = std::make_unique<StaticPolicy>(std::move(placement), std::move(local),
                                           Seconds(spec_.grace_period),
                                           static_cast<PolicyEffects&>(*this));
}

// The policy adds the hosts as it needs them.
void Supervisor::make_elastic_policy() {
  extras_.set_listen(!spec_.elastic.discovery_script.empty() || spec_.hosts.size() > 1);
  without_hosts_ = spec_;
  without_hosts_.hosts = std::vector<Host>();
  PolicyEffects& effects = *this;
  if (spec_.resizes_in_place()) {
    policy_ = std::make_unique<ElasticPolicy>(elastic_options(spec_), effects, now());
  } else {
    policy_ = std::make_unique<RestartPolicy>(elastic_options(spec_), effects, now(),
                                              context_.expected_slots);
  }
}

void Supervisor::list_hosts(bool has_run) {
  const std::string& script = spec_.elastic.discovery_script;
  const auto list = [this](std::vector<Host> hosts) {
    for (Host& host : hosts) host.slots = host.slots ? host.slots : spec_.slots_per_host;
    policy_->hosts_listed(hosts);
    tick_soon();
  };
  for (const auto& [rank, name] : context_.dropped_hosts) policy_->host_is_slow(name);
  if (script.empty()) return list(spec_.hosts);
  discovery_.emplace(context_.loop, script, Seconds(spec_.connect.start_timeout),
                     Discovery::Handlers{.on_hosts = list,
                                         .warn = [this](const std::string& text) { warn(text); }},
                     has_run);
}

Outcome Supervisor::run() {
  tick();
  context_.loop.run_until([this] { return over() && !(collector_ && collector_->is_reporting()); });
  discovery_.reset();
  context_.monitor.unwatch();
  has_failed_ = policy_->outcome().status != 0;
  if (const std::optional<int> worker = policy_->outcome().worker) {
    burn_in_.suspect(workers_.host_of(*worker));
  }
  const bool is_interrupted = policy_->outcome().interrupted;
  if (!keeps_agents() || is_interrupted) context_.snapshots.flush_all();
  workers_.finish();
  // Snapshots get a grace period of their own to reach the disk.
  if (is_interrupted)
    stop_waiting_soon(Seconds(context_.snapshots.empty() ? 0 : spec_.grace_period));
  context_.loop.run_until([this] { return !workers_.has_open_hosts() || output_timed_out_; });
  pool_.close();
  if (collector_) collector_->close();
  workers_.publish_results();
  Outcome outcome = policy_->outcome();
  outcome.evidence = evidence(outcome);
  return outcome;
}

void Supervisor::interrupt(int signal, const std::string& report) {
  is_interrupted_ = true;
  clock_.update();
  // A launcher that takes over must not restart the job either.
  if (ending_) {
    ending_->set_interrupted(true);
    ending_->set_host_lost(false);
    send_ending();
  }
  policy_->interrupt(signal, report, now());
  tick_at(paused_until_ = now());
}

void Supervisor::end_attempt(Outcome cause) {
  policy_->end_attempt(std::move(cause), now());
  tick_soon();
}

bool Supervisor::has_workers_on(int host) const {
  return std::ranges::any_of(policy_->workers(),
                             [&](const auto& entry) { return entry.second.host == host; });
}

void Supervisor::kill() {
  policy_->kill(now());
  tick_at(paused_until_ = now());
}

void Supervisor::stop_waiting_soon(Seconds longer) {
  output_timeout_.start(std::chrono::seconds(3) + longer, [this] { output_timed_out_ = true; });
}

void Supervisor::request_status(StatusCollector::StatusCallback callback) {
  collector_ ? collector_->request_status(std::move(callback)) : callback(std::nullopt);
}

void Supervisor::request_stacks(std::vector<int> ranks, bool as_json,
                                StatusCollector::TextCallback callback) {
  if (!collector_) return callback(std::nullopt);
  const std::vector<int> ids = workers_of(ranks);
  collector_->request_stacks(ranks, ids, as_json, std::move(callback));
}

std::vector<int> Supervisor::workers_of(std::vector<int>& ranks) const {
  const std::vector<int>& all = workers_.by_rank();
  if (ranks.empty()) {
    ranks.resize(all.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  std::vector<int> ids;
  for (const size_t rank : ranks) {
    if (rank >= all.size())
      reject("--rank: the job has ", counted(std::ssize(all), "rank"), ", so no rank ", rank);
    ids.push_back(all[rank]);
  }
  return ids;
}

void Supervisor::tick() {
  ticking_soon_ = false;
  const Seconds next = policy_->tick(now());
  paused_until_ = now() + kPausePerEntry * (std::ssize(policy_->workers()) + pool_.size());
  if (!ticking_soon_) tick_at(next);
}

void Supervisor::tick_at(Seconds when) {
  if (when == kNever) return tick_timer_.cancel();
  const Seconds shortest = clock_.is_paused() ? JobClock::kPeriod : Seconds(0);
  tick_timer_.start(std::max(std::max(when, paused_until_) - now(), shortest), [this] { tick(); });
}

// Do not re-arm the timer, or a stream of events would postpone it for ever.
void Supervisor::tick_soon() {
  if (!std::exchange(ticking_soon_, true)) tick_at(now());
}

void Supervisor::on_event(int host, const pb::Event& event) {
  if (!workers_.is_plausible(host, event)) return pool_.fail(host, {kImplausible});
  if (collector_) collector_->on_host_event(host);
  sender_.on_event(host, event);
  tell_monitor(event);
  tell_policy(*policy_, host, event, now());
  workers_.on_event(event);
  if (event.has_rendezvous()) on_rendezvous(event.rendezvous());
  if (event.has_sample_reply() && collector_) on_samples(host, event.sample_reply());
  if (event.has_trace_reply()) traces_.on_reply(host, event.trace_reply());
  if (event.has_breakpoint())
    breakpoints_.on_event(host, event.breakpoint(), context_.nodes != nullptr && host != 0);
  if (event.has_stalled() && collector_) on_stall(event.stalled().fatal());
  if (event.has_slow_exit()) on_slow_exit(event.slow_exit());
  if (event.has_needs_restarts() && spec_.resizes_in_place()) {
    needs_restarts_ = true;
    end_attempt({.status = kLauncherStatus,
                 .report =
                     "the script uses torch.distributed, which cannot change its ranks while it "
                     "runs (--torch-env says so at the start)",
                 .resize = true});
  }
  if (event.has_input_taken() && context_.resumption.epoch > 1) {
    end_attempt({.status = kLauncherStatus,
                 .report = "rank 0 reads its input, the rest of which was lost with the launcher",
                 .interrupted = true});
  }
  if (event.has_prepared()) on_prepared(host);
  if (event.has_versions()) {
    const Environment versions = with_variables(event.versions().versions());
    if (const auto text = context_.versions.answered(pool_.address(host), versions)) warn(*text);
  }
  tick_soon();
}

void Supervisor::on_prepared(int host) {
  const std::vector<HostError>& errors = pool_.errors(host);
  const auto fatal = std::ranges::find_if(errors, &HostError::status);
  const auto error = fatal != errors.end() ? *fatal : requirements_.error(pool_.report(host));
  if (!error && !over()) {
    pool_.log_warnings(host, 1);
    if (spec_.burn_in.enabled) return burn_in_.admit(host);
  }
  on_verdict(host, error);
}

void Supervisor::on_verdict(int host, const std::optional<HostError>& error) {
  // A static job gets its policy once all of its hosts are fit.
  if (!policy_) return error ? pool_.fail(host, *error) : void();
  tick_soon();
  if (error || over()) {
    pool_.hang_up(host);
    return policy_->host_lost(host, error.value_or(HostError{}), now());
  }
  workers_.open_host(host);
  if (breakpoints_.is_held()) send_hold(host);
  report_ready(host);
}

std::set<int> Supervisor::busy_hosts() const {
  std::set<int> hosts;
  if (!policy_) return hosts;
  for (const auto& [id, worker] : policy_->workers()) hosts.insert(worker.host);
  return hosts;
}

void Supervisor::report_ready(int host) {
  const int slots = std::max(pool_.report(host).gpus(), 1);
  const int reserved = pool_.address(host).slots.value_or(slots);
  policy_->host_ready(host, slots, pool_.type(host).reserves_slots ? reserved : kMaxRanksPerHost);
}

void Supervisor::on_rendezvous(const pb::Rendezvous& step) {
  if (step.has_stalled()) collector_->stalled();
  const std::vector<int>& ranks = workers_.by_rank();
  if (step.has_lost_peer() && step.lost_peer() < std::ssize(ranks)) {
    pool_.suspect(workers_.host_of(ranks[step.lost_peer()]));
  }
}

// No runtime of ours is in these workers to fail their operations, so the launcher ends them.
void Supervisor::on_stall(bool is_fatal) {
  if (!is_fatal) return collector_->stalled();
  collector_->stalled([this](const std::string& report) {
    std::vector<std::string> lines = split(report, '\n');
    lines.resize(lines.size() > 1 && lines[1].starts_with(' ') ? 2 : 1);
    end_attempt({.status = 1,
                 .report = "the job has stalled for the shutdown time: " +
                           join(split_words(join(lines, " ")), " ")});
  });
}

void Supervisor::on_slow_exit(int worker) {
  if (!workers_.rank_of(worker)) return;
  log_warning(cat(workers_.describe(worker),
                  " has finished its script, but its Python has not exited within the stall "
                  "warning time: an exit handler or a library's destructor is still running"));
}

// Agents know workers by id, and the collector knows them by rank.
void Supervisor::on_samples(int host, const pb::SampleReply& answer) {
  pb::SampleReply by_rank;
  by_rank.set_round(answer.round());
  for (const auto& sample : answer.workers()) {
    const auto rank = workers_.rank_of(sample.worker());
    if (rank) (*by_rank.add_workers() = sample).set_worker(*rank);
  }
  collector_->on_samples(host, by_rank);
}

void Supervisor::on_output(int host, const pb::Output& output) {
  if (output.kind() != pb::Output::END) {
    return workers_.runs_on(output.worker(), host) ? workers_.on_output(host, output)
                                                   : pool_.fail(host, {kImplausible});
  }
  pool_.confirm_output(host, output.number());
  (keeps_agents() && output.is_reusable()) ? pool_.keep(host) : pool_.hang_up(host);
  close_host(host, false);
  policy_->host_released(host, now());
}

void Supervisor::on_lost(int host, const HostError& error) {
  close_host(host, true);
  policy_->host_lost(host, error, now());
}

void Supervisor::close_host(int host, bool lost) {
  if (const auto placed = placed_agents_.find(host); placed != placed_agents_.end() && !ending_) {
    const auto runs = [this](int rank) { return policy_->workers().contains(rank); };
    placed->second.has_succeeded = std::ranges::none_of(placed->second.ranks, runs);
  }
  workers_.close_host(host, lost);
  if (const auto text = context_.versions.closed(pool_.address(host), lost)) warn(*text);
  sender_.forget(host);
  breakpoints_.forget(host);
  traces_.host_lost(host);
  routes_.forget(host);
  if (collector_) collector_->host_lost(host);
  tick_soon();
}

void Supervisor::release_host(int host) {
  pool_.flush_snapshots(host);
  workers_.finish_host(host);
}

void Supervisor::add_host(int host, const Host& address) {
  try {
    pool_.add(host, resolve_added_host(without_hosts_, address, current_environment()), extras_);
  } catch (const Error& error) {
    // Bad credentials should stop a launch, but ones that expire should not stop a job that runs.
    if (!collector_) throw;
    scope_.post([this, host, why = HostError{error.what()}] { on_lost(host, why); });
  }
}

void Supervisor::spawn(const Generation& forecast, int first) {
  const Placement& placement = forecast.placement;
  if (!collector_) {
    for (int host = 0; host < std::ssize(placement.ranks_on); ++host) {
      if (spec_.resizes_in_place() || placement.ranks_on[host].empty()) continue;
      std::optional<AgentAddress> agent = pool_.agent(host);
      if (!agent) continue;
      agent->ranks = placement.ranks_on[host];
      placed_agents_[host] = std::move(*agent);
    }
    context_.on_start(placement);
    set_ranks(forecast);
  }
  context_.output.open_files(placement.size());
  std::vector<int> hosts;
  for (int host = 0; host < std::ssize(placement.ranks_on); ++host) {
    const std::vector<int>& ranks = placement.ranks_on[host];
    const std::span new_ranks(std::ranges::lower_bound(ranks, first), ranks.end());
    if (new_ranks.empty()) continue;
    workers_.open_host(host);
    workers_.start(forecast, new_ranks, policy_->max_local_workers(host),
                   policy_->generation().number);
    hosts.push_back(host);
  }
  routes_.find(hosts);
}

// The collector keeps a reference to the placement, so `generation` must be the policy's own.
void Supervisor::set_ranks(const Generation& generation) {
  workers_.set_ranks(generation.workers);
  if (collector_) collector_->close();
  collector_.emplace(context_.loop, pool_, generation.placement, context_.recorder);
  watch(generation);
}

void Supervisor::assign(const Generation& generation) {
  const Placement& placement = generation.placement;
  frames::Assignment assignment{.generation = generation.number,
                                .secret = secret_,
                                .interfaces = spec_.network.interfaces,
                                .first_port = spec_.network.ports.first,
                                .last_port = spec_.network.ports.last,
                                .elastic = spec_.resizes_in_place(),
                                .synchronise = generation.synchronise,
                                .commit = generation.commit};
  // Ranks hear only of the hosts that have a rank.
  std::map<int, int> index_of;
  for (const RankSlot& slot : placement.slots) {
    const auto [entry, is_new] = index_of.try_emplace(slot.host, index_of.size());
    if (is_new) assignment.host_names.push_back(placement.host_names[slot.host]);
    assignment.host_of_rank.push_back(entry->second);
  }
  sender_.to_all(placement, generation.connections, assignment);
  if (!assignment.elastic) return;  // The ranks of a static job never change.
  context_.recorder.set_ranks(placement);
  set_ranks(generation);
}

void Supervisor::gather(const Generation& generation, std::vector<std::string> by_rank) {
  sender_.to_all(generation.placement, generation.connections,
                 frames::Gathered{std::move(by_rank)});
}

void Supervisor::send(int worker, uint64_t connection, const frames::Frame& frame) {
  sender_.to_one(workers_.host_of(worker), connection, frame);
}

void Supervisor::abort_all(const std::string& reason) {
  pb::Command command;
  command.set_abort(reason);
  for (int host = 0; host < pool_.size(); ++host) pool_.send(host, command);
}

void Supervisor::notify(const std::string& kind, const std::string& text) {
  if (kind == "resized") note_reset(text);
  context_.recorder.announce(kind, text);
}

void Supervisor::warn(const std::string& text) {
  log_warning(text);
  context_.recorder.note("warning", text);
}

// Returns the end of the failed worker's standard error under a heading, or nothing.
std::string Supervisor::evidence(const Outcome& outcome) const {
  if (!outcome.worker) return "";
  const std::vector<std::string> lines = context_.output.last_errors(*outcome.worker);
  if (lines.empty()) return "";
  const Placement& placement = policy_->generation().placement;
  return cat("the standard error of ",
             outcome.rank ? placement.describe(*outcome.rank) : "a worker", " ends with:\n  | ",
             join(lines, "\n  | "));
}

}  // namespace hvd
