#include "launcher/job/run.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "common/address.h"
#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/store.h"
#include "launcher/hosts/node_server.h"
#include "launcher/hosts/waiting.h"
#include "launcher/job/dependency.h"
#include "launcher/job/event_hook.h"
#include "launcher/job/launcher_state_keeper.h"
#include "launcher/job/metrics_endpoint.h"
#include "launcher/job/queueing.h"
#include "launcher/job/restart_loop.h"
#include "launcher/job/supervisor.h"
#include "launcher/job/suspension.h"
#include "launcher/monitor/job_metrics.h"
#include "launcher/monitor/job_monitor.h"
#include "launcher/output/console.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr Seconds kFenceCheckTimeout{2};
constexpr Seconds kReleaseTimeout{1};
// Nobody wonders where the time of a shorter job went.
constexpr double kShortJobSeconds = 60;

// The caller of horovod.run could not get the results from another launcher, and a Slurm job ends
// with the script that waits for this one.
bool can_be_taken_over(const Invocation& invocation) {
  return invocation.call_directory.empty() &&
         (invocation.detach || std::getenv("SLURMD_NODENAME") == nullptr);
}

// A job through all its attempts: what it does about signals, requests and other launchers.
class Launch {
 public:
  Launch(EventLoop& loop, const Invocation& invocation, std::optional<Detachment>& detachment,
         const JobRecord& record, LauncherState state, const std::string& folder = "")
      : loop_(loop),
        invocation_(invocation),
        state_(std::move(state)),
        spec_(state_.spec),
        detachment_(detachment),
        id_(record.id),
        former_host_(record.host),
        is_taking_over_(!folder.empty()),
        server_(loop, id_, record.epoch, std::bind_front(&Launch::answer, this)),
        recorder_(loop, record, folder, [this] { on_superseded(); }),
        hook_(loop, spec_.on_event, recorder_),
        monitor_(loop, recorder_, spec_.straggler_time,
                 is_taking_over_ ? text_if_readable(series_path(folder)) : ""),
        input_(loop),
        output_(loop, spec_, &recorder_.history(),
                detachment_ ? nullptr : std::make_unique<Screen>(loop, spec_, input_.is_open()),
                [this] { stop(SIGPIPE, "stopped, because nothing reads the output any more"); }),
        suspension_(loop, {.announce = std::bind_front(&Launch::announce_suspension, this),
                           .is_announced = [this] { return is_acknowledged(); },
                           .on_continued = [this] { recorder_.save(); }}),
        keeper_(loop, state_, recorder_, can_be_taken_over(invocation),
                [this] { return current_agents(); }),
        snapshots_(loop,
                   [this](const std::string& text) {
                     log_warning(text);
                     recorder_.note("warning", text);
                   }),
        idle_agents_(loop, nullptr, nullptr, &snapshots_),
        queueing_(loop, spec_, recorder_, idle_agents_, [this] { return_if_detached(); }),
        needs_slots_(spec_.queue && !is_taking_over_) {
    idle_agents_.allow_resuming(spec_, resumption());
  }

  Outcome run(Fd endpoint, const std::optional<StoredJob>& after = std::nullopt) {
    handle_signals();
    copy_log_to([this](std::string_view line) { recorder_.history().append(line); });
    log_progress("this is job " + id_);
    Outcome outcome = outcome_of([&] {
      if (detachment_) recorder_.require_record();
      if (!spec_.metrics.empty()) {
        const bool port_may_be_held = after || spec_.queue || is_taking_over_;
        port_may_be_held ? metrics_.open_when_free(spec_.metrics) : metrics_.open(spec_.metrics);
      }
      if (after) await_success(loop_, *after, recorder_, [this] { return_if_detached(); });
      output_.open(id_);
      if (is_taking_over_) output_.resume(state_.first_size);
      if (endpoint) serve_nodes(std::move(endpoint));
      return RestartLoop(loop_, state_, recorder_, monitor_, nodes_ ? &*nodes_ : nullptr,
                         std::bind_front(&Launch::try_attempt, this))
          .run();
    });
    if (!is_taking_over_) {
      outcome_of([this] {
        await_snapshots();
        return Outcome{};
      });
      outcome_of([this] {
        idle_agents_.close();
        return Outcome{};
      });
      outcome_of([this] {
        keeper_.finish();
        return Outcome{};
      });
    }
    if (outcome.status == 0 && snapshots_.has_failed_to_flush()) {
      outcome.status = kLauncherStatus;
      outcome.report = "the workers have succeeded, but their newest snapshot is not on disk";
    }
    output_.close();
    if (!is_taking_over_) close_account(outcome);
    log_outcome(outcome);
    copy_log_to(nullptr);
    if (is_taking_over_) return outcome;
    recorder_.finish(outcome);
    // A signal may cut this wait short, but it cannot change how the job has ended.
    outcome_of([&] {
      if (nodes_) nodes_->finish(outcome);
      hook_.finish();
      return Outcome{};
    });
    return outcome;
  }

 private:
  void close_account(const Outcome& outcome) {
    const bool has_failed =
        outcome.status != 0 && (!outcome.interrupted || outcome.rank || outcome.host_lost);
    if (has_failed) monitor_.interrupt(true);
    monitor_.finish(has_failed && state_.first_size > 0 ? std::optional(outcome.report)
                                                        : std::nullopt);
    const bool is_long = recorder_.record().goodput.value_or(Goodput()).total() >= kShortJobSeconds;
    for (const std::string& line : closing_lines(recorder_.record())) {
      is_long ? log_notice(line) : log_progress(line);
    }
  }

  void serve_nodes(Fd endpoint) {
    const auto on_change = [this](const Outcome& cause, std::optional<int> host) {
      const auto supervisor = supervisor_.lock();
      if (supervisor && (!host || supervisor->has_workers_on(*host)))
        supervisor->end_attempt(cause);
    };
    nodes_.emplace(
        loop_, spec_, id_, std::move(endpoint),
        NodeServer::Handlers{on_change, std::bind_front(&JobRecorder::note, &recorder_)});
    spec_.connect.via = Via::node;
    if (std::exchange(spec_.orphan_timeout, 0) > 0) {
      log_notice(
          "--orphan-timeout is ignored: with an hvdrun on each node, links do not reconnect");
    }
    idle_agents_.allow_resuming(spec_, resumption());
  }

  // The agents that were kept for a restart have yet to write theirs.
  void await_snapshots() {
    snapshots_.flush_all();
    const auto is_written = [this] { return !snapshots_.is_flushing(); };
    if (is_written()) return;
    if (!told_to_stop_) return loop_.run_until(is_written);
    run_at_most(loop_, Seconds(spec_.grace_period), is_written);
  }

  AttemptResult try_attempt(int expected_slots) {
    AttemptResult result;
    do {
      result = {};
      result.outcome = outcome_of([&] {
        if (std::exchange(needs_slots_, false) && queueing_.await_slots(resumption())) {
          monitor_.update();  // The time until now counts as waiting.
          recorder_.starting();
        }
        return run_attempt(expected_slots, result);
      });
    } while (needs_slots_ && !told_to_stop_);
    // A launcher that wakes up after the job has ended under another finds all its hosts lost.
    if (result.outcome.host_lost && keeper_.has_saved()) check_fence();
    result.was_told_to_stop = told_to_stop_;
    return result;
  }

  Outcome run_attempt(int expected_slots, AttemptResult& result) {
    const auto supervisor =
        std::make_shared<Supervisor>(JobContext{.loop = loop_,
                                                .spec = spec_,
                                                .recorder = recorder_,
                                                .monitor = monitor_,
                                                .dropped_hosts = dropped_hosts_,
                                                .input = input_,
                                                .output = output_,
                                                .idle_agents = idle_agents_,
                                                .snapshots = snapshots_,
                                                .versions = versions_,
                                                .burn_in = burn_in_,
                                                .nodes = nodes_ ? &*nodes_ : nullptr,
                                                .restart_count = state_.restart_count,
                                                .expected_slots = expected_slots,
                                                .function_directory = invocation_.call_directory,
                                                .resumption = resumption(),
                                                .on_start = std::bind_front(&Launch::begin, this)});
    attempt_ = supervisor;
    if (!is_taking_over_) state_.size = 0;
    Outcome outcome;
    try {
      is_taking_over_ ? take_over(*supervisor) : supervisor->prepare();
      supervisor_ = supervisor;
      for (const Callback& request : std::exchange(deferred_requests_, {})) request();
      outcome = supervisor->run();
    } catch (const std::exception&) {
      HostPool& pool = supervisor->pool();
      if (state_.size == 0) result.unusable_hosts = pool.unusable_hosts();
      needs_slots_ = spec_.queue && state_.size == 0 && pool.lacks_only_slots();
      // The job may wait for those hosts, and the others' agents with it.
      if (!result.unusable_hosts.empty() && state_.restart_count > 0 && !supervisor_.lock()) {
        for (int host = 0; host < pool.size(); ++host) pool.keep(host);
      }
      // Agents that are not told would wait for another launcher.
      supervisor_.reset();
      if (!is_taking_over_) pool.close();
      throw;
    }
    result.has_run = true;
    if (supervisor->needs_restarts()) spec_.torch_env = true;
    return outcome;
  }

  void take_over(Supervisor& supervisor) {
    const std::vector<AgentAddress> agents = state_.agents;
    const AgentStates agent_states = supervisor.reach(agents);
    if (std::ranges::none_of(agent_states, &AgentStates::value_type::has_value)) {
      for (int host = 0; host < std::ssize(agents); ++host) {
        if (supervisor.pool().is_gone(host) || agents[host].has_succeeded) continue;
        fail(ErrorKind::system,
             "cannot take the job over, because no host answers: ", agents[host].host.name, ": ",
             supervisor.pool().errors(host).back().message());
      }
    }
    is_taking_over_ = false;
    const std::optional<Adoption> found = adoption_of(state_, agent_states);
    if (!found || std::ranges::none_of(found->workers, &Adoption::Worker::is_found)) {
      fail(ErrorKind::system, "the job's launcher has died, and its workers are gone: it was ",
           "attached, or was starting them, or nobody took over within --orphan-timeout");
    }
    restore_variables(state_, agent_states, spec_);
    supervisor.adopt(agents, agent_states, *found, [this](const Placement& placement) {
      recorder_.taken_over(placement, former_host_);
      open_attempt(placement);
    });
  }

  void begin(const Placement& placement) {
    idle_agents_.dismiss_all();
    recorder_.started(placement);
    open_attempt(placement);
  }

  void open_attempt(const Placement& placement) {
    output_.begin_attempt(placement.size());
    state_.size = placement.size();
    if (state_.first_size == 0) state_.first_size = placement.size();
    keeper_.save();
    return_if_detached();
  }

  void return_if_detached() {
    if (!detachment_) return;
    // The agents get no heartbeat meanwhile.
    recorder_.await_record(std::chrono::duration<double>(spec_.failure_timeout / 4));
    detachment_->complete(detached_text(invocation_, id_));
    detachment_.reset();
  }

  std::vector<HostPool*> pools() {
    std::vector<HostPool*> all{&idle_agents_};
    if (const auto attempt = attempt_.lock()) all.push_back(&attempt->pool());
    return all;
  }

  bool is_acknowledged() { return std::ranges::all_of(pools(), &HostPool::is_acknowledged); }

  HostPool::Resumption resumption() {
    const bool detached = recorder_.record().detached;
    return {.epoch = state_.epoch,
            .orphan_timeout = spec_.orphan_timeout_if(detached),
            .detached = detached,
            .dismisser = &keeper_.dismisser(),
            .on_agents_changed = [this] { keeper_.save_soon(); },
            .on_superseded = [this] { on_superseded(); },
            .notify = std::bind_front(&JobRecorder::announce, &recorder_)};
  }

  [[nodiscard]] std::optional<LauncherStateKeeper::Agents> current_agents() const {
    if (is_taking_over_) return std::nullopt;
    LauncherStateKeeper::Agents agents;
    if (const auto attempt = attempt_.lock()) agents.busy = attempt->agents();
    for (int host = 0; host < idle_agents_.size(); ++host) {
      if (auto agent = idle_agents_.agent(host)) agents.idle.push_back(std::move(*agent));
    }
    return agents;
  }

  void check_fence() {
    recorder_.save();
    recorder_.await_record(kFenceCheckTimeout);
    run_at_most(loop_, Seconds(0), [] { return false; });
  }

  // Nothing is destroyed in order, because that would signal agents that are another's now.
  void on_superseded() {
    if (std::exchange(is_superseded_, true)) return;
    keeper_.abandon();
    copy_log_to(nullptr);
    log_error(cat("another launcher has taken over; hvdrun attach ", id_, " follows the job"));
    set_log_level("error");
    for (HostPool* pool : pools()) pool->release();
    run_at_most(loop_, kReleaseTimeout, [this] { return is_acknowledged(); });
    console::flush(std::chrono::seconds(1));
    std::_Exit(kLauncherStatus);
  }

  void announce_suspension(bool suspended) {
    for (HostPool* pool : pools()) pool->set_suspended(suspended);
  }

  void handle_signals() {
    const auto on_signal = [this](int signal) {
      ask_to_stop(signal, "stopped by " + signal_name(signal));
    };
    on_stop_signals(loop_, on_signal);
    // horovod.run stops its launcher with SIGTERM, whatever the caller's own process ignores.
    if (!invocation_.call_directory.empty())
      loop_.on_signal(SIGTERM, std::bind_front(on_signal, SIGTERM));
    for (const int signal : {SIGUSR1, SIGUSR2}) {
      if (was_ignored_at_start(signal)) continue;
      loop_.on_signal(signal, [this, signal] {
        if (const auto supervisor = supervisor_.lock()) supervisor->forward(signal);
      });
    }
  }

  void ask_to_stop(int signal, const std::string& report) {
    stop(signal, report);
    const auto supervisor = supervisor_.lock();
    if (supervisor->over()) return supervisor->stop_waiting_soon();
    log_notice(cat("stopping the job; its workers have ", spec_.grace_period, " s",
                   signal == SIGINT ? ", unless you press Ctrl-C again" : ""));
  }

  // Without a prepared supervisor this throws, which ends whatever step is running the loop.
  void stop(int signal, const std::string& report) {
    told_to_stop_ = true;
    if (const auto supervisor = supervisor_.lock()) return supervisor->interrupt(signal, report);
    throw LaunchError({.status = 128 + signal, .report = report, .interrupted = true});
  }

  void answer(const std::string& question, const ControlServer::Answer& reply) {
    const auto supervisor = supervisor_.lock();
    if (is_taking_over_ && (question == request::kStop || question == request::kKill)) {
      return deferred_requests_.push_back([this, question, reply] { answer(question, reply); });
    }
    if (question == request::kStatus || question == request::kStatusJson) {
      const auto show = [this, reply,
                         as_json = question == request::kStatusJson](std::optional<LiveView> view) {
        monitor_.update();
        if (view) monitor_.complete(*view);
        reply(status_text(recorder_.record(), view, as_json));
      };
      return supervisor ? supervisor->request_status(show) : show(std::nullopt);
    }
    if (question == request::kLatestJson) {
      monitor_.update();
      return reply(status_text(recorder_.record(), monitor_.latest(), true));
    }
    if (question == request::kSeries) return reply(monitor_.series().text());
    if (question.starts_with(request::kStacks)) return answer_with_stacks(question, reply);
    if (question.starts_with(request::kTrace)) return answer_with_trace(question, reply);
    if (question.starts_with(request::kPromptView) || question.starts_with(request::kPromptInput))
      return reply(supervisor ? supervisor->answer_prompt(question) : "");
    if (question != request::kStop && question != request::kKill) return;
    reply("");
    ask_to_stop(SIGTERM, "stopped by hvdrun stop");
    if (question == request::kKill) supervisor->kill();
  }

  void answer_with_stacks(const std::string& question, const ControlServer::Answer& reply) {
    const std::vector<std::string> words = split_words(question);
    const auto show = [reply](const std::optional<std::string>& text) {
      reply(text.value_or(cat(request::kRefusal, "the job has no workers at the moment")));
    };
    try {
      const auto supervisor = supervisor_.lock();
      if (!supervisor) return show(std::nullopt);
      supervisor->request_stacks(words.size() > 1 ? parse_ranks(words[1]) : std::vector<int>(),
                                 words[0] == request::kStacksJson, show);
    } catch (const Error& error) {
      reply(cat(request::kRefusal, error.what()));
    }
  }

  void answer_with_trace(const std::string& question, const ControlServer::Answer& reply) {
    try {
      const auto supervisor = supervisor_.lock();
      if (!supervisor) reject("the job has no workers at the moment");
      supervisor->request_trace(question, reply);
    } catch (const Error& error) {
      reply(cat(request::kRefusal, error.what()));
    }
  }

  EventLoop& loop_;
  const Invocation& invocation_;
  LauncherState state_;
  JobSpec& spec_;  // That of the state. The hosts may change between attempts.
  std::optional<Detachment>& detachment_;  // Set until the command has returned.
  std::string id_;
  std::string former_host_;
  bool is_taking_over_;   // Until the agents have answered, the job is not this launcher's to end.
  ControlServer server_;  // The record's readers ask it whether the job lives, so it comes first.
  JobRecorder recorder_;
  EventHook hook_;
  JobMonitor monitor_;
  DroppedHosts dropped_hosts_;
  Input input_;
  WorkerOutput output_;
  Suspension suspension_;
  LauncherStateKeeper keeper_;
  std::optional<NodeServer> nodes_;
  SnapshotRoster snapshots_;
  HostPool idle_agents_;
  Queueing queueing_;
  bool needs_slots_;  // The next attempt begins in the queue.
  VersionCheck versions_;
  BurnInRecord burn_in_;
  std::weak_ptr<Supervisor> attempt_;
  std::weak_ptr<Supervisor> supervisor_;     // The same, once it is prepared.
  std::vector<Callback> deferred_requests_;  // Until the job is taken over.
  MetricsEndpoint metrics_{loop_,
                           [this] { return job_metrics(recorder_.record(), monitor_.latest()); }};
  bool is_superseded_ = false;
  bool told_to_stop_ = false;
};

}  // namespace

Outcome run_job(EventLoop& loop, const Invocation& invocation,
                std::optional<Detachment>& detachment, Fd endpoint) {
  std::error_code ignored;
  JobRecord record = new_record(invocation.spec, invocation.detach);
  if (invocation.call_directory.empty()) record.typed = invocation.typed;
  // The job is looked up before this one has a record, which may have the same name.
  std::optional<StoredJob> after;
  if (!invocation.after.empty()) {
    after = prefix_errors("--after", [&] { return find_job(invocation.after); });
  }
  if (endpoint) record.orphan_timeout = 0;  // The links to other nodes do not reconnect.
  LauncherState state{.job_id = record.id,
                      .spec = invocation.spec,
                      .machine = host_name(),
                      .directory = std::filesystem::current_path(ignored),
                      .route_variables = route_variables_of(current_environment())};
  return Launch(loop, invocation, detachment, record, std::move(state))
      .run(std::move(endpoint), after);
}

Outcome take_over_job(EventLoop& loop, const std::string& folder, bool is_forced,
                      std::optional<Detachment>& detachment) {
  std::optional<Takeover> takeover = begin_takeover(loop, folder, is_forced);
  if (!takeover) return {};
  const Invocation invocation{.detach = true};
  return Launch(loop, invocation, detachment, takeover->record, std::move(takeover->state), folder)
      .run(Fd());
}

void on_stop_signals(EventLoop& loop, const std::function<void(int)>& handler) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    if (!was_ignored_at_start(signal)) loop.on_signal(signal, std::bind_front(handler, signal));
  }
}

std::string detached_text(const Invocation& invocation, const std::string& job_id) {
  return (invocation.json ? cat(R"({"id": ")", job_id, R"("})") : job_id) + '\n';
}

}  // namespace hvd
