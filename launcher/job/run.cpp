#include "launcher/job/run.h"

#include <csignal>

#include "common/strings.h"
#include "common/text.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/store.h"
#include "launcher/hosts/node_server.h"
#include "launcher/hosts/waiting.h"
#include "launcher/job/supervisor.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kRestartPause{1};

// A host that is cut off notices within two heartbeats of the launcher, and takes 2 s to end its
// workers.
std::chrono::duration<double> pause_after_loss(const JobSpec& spec) {
  return std::chrono::duration<double>(2 +
                                       2 * std::max(1.0, heartbeat_period(spec.failure_timeout)));
}

// A job through all its attempts: what it does about signals and requests, and when it runs again.
class Launch {
 public:
  Launch(EventLoop& loop, const Invocation& invocation, std::optional<Detachment>& detachment)
      : loop_(loop),
        invocation_(invocation),
        spec_(invocation.spec),
        detachment_(detachment),
        id_(new_job_id()),
        server_(loop, id_, std::bind_front(&Launch::answer, this)),
        recorder_(loop, spec_, id_, invocation.detach),
        input_(loop),
        output_(loop, spec_, &recorder_.history(),
                detachment_ ? nullptr : std::make_unique<Screen>(loop, spec_, input_.is_open()),
                [this] { stop(SIGPIPE, "stopped, because nothing reads the output any more"); }) {}

  Outcome run(Fd endpoint) {
    handle_signals();
    copy_log_to([this](std::string_view line) { recorder_.history().append(line); });
    log_progress("this is job " + id_);
    Outcome outcome = outcome_of([&] {
      if (detachment_) recorder_.require_record();
      output_.open(id_);
      if (endpoint) serve_nodes(std::move(endpoint));
      return run_attempts();
    });
    output_.close();
    log_outcome(outcome);
    copy_log_to(nullptr);
    recorder_.finish(outcome);
    // A signal may cut this wait short, but it cannot change how the job has ended.
    outcome_of([&] {
      if (nodes_) nodes_->finish(outcome);
      return Outcome{};
    });
    return outcome;
  }

 private:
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
  }

  Outcome run_attempts() {
    for (int resizes = 0;;) {
      if (nodes_) spec_.hosts = nodes_->gather();
      bool has_run = false;
      Outcome outcome = outcome_of([&] { return run_attempt(has_run); });
      if (outcome.status == 0 || outcome.interrupted || told_to_stop_) return outcome;
      if (is_resize(outcome)) {
        if (const auto limit = spec_.elastic.reset_limit; limit && ++resizes > *limit) {
          outcome.report += cat(", and the limit of ", counted(*limit, "reset"), " is used up");
          return outcome;
        }
        log_notice("restarting the job at its new size: " + outcome.report);
      } else if (!has_run || restart_count_ == spec_.restarts) {
        return outcome;
      } else {
        log_outcome(outcome);
        log_notice(
            cat("restarting the job: attempt ", ++restart_count_ + 1, " of ", spec_.restarts + 1));
      }
      recorder_.restarting(outcome.report);
      if (spec_.elastic.wanted() && !spec_.resizes_in_place()) spec_.np = spec_.elastic.min_np;
      expected_slots_ = outcome.expected_slots;
      if (outcome.resize) continue;
      run_at_most(loop_, outcome.host_lost ? pause_after_loss(spec_) : kRestartPause,
                  [] { return false; });
    }
  }

  // A job that may change its size goes on without a host, whichever rank has noticed first. But if
  // the same hosts come back only for one to be lost again, that is a failure like any other.
  bool is_resize(const Outcome& outcome) {
    const std::vector<std::string> before = std::exchange(hosts_at_loss_, {});
    if (outcome.resize) return true;
    const bool may_resize = nodes_ ? spec_.nodes.count.min < spec_.nodes.count.max
                                   : spec_.elastic.wanted() && !spec_.resizes_in_place();
    if (may_resize && nodes_ && nodes_->has_lost_node()) return true;
    if (!may_resize || !outcome.host_lost) return false;
    for (const JobRecord::Rank& rank : recorder_.record().ranks)
      hosts_at_loss_.push_back(rank.host);
    return hosts_at_loss_ != before;
  }

  Outcome run_attempt(bool& has_run) {
    const auto supervisor =
        std::make_shared<Supervisor>(JobContext{.loop = loop_,
                                                .spec = spec_,
                                                .recorder = recorder_,
                                                .input = input_,
                                                .output = output_,
                                                .nodes = nodes_ ? &*nodes_ : nullptr,
                                                .restart_count = restart_count_,
                                                .expected_slots = expected_slots_,
                                                .function_directory = invocation_.call_directory,
                                                .on_start = std::bind_front(&Launch::begin, this)});
    supervisor->prepare();
    supervisor_ = supervisor;
    Outcome outcome = supervisor->run();
    has_run = true;
    if (supervisor->needs_restarts()) spec_.torch_env = true;
    return outcome;
  }

  void begin(const Placement& placement) {
    output_.begin_attempt(placement.size());
    recorder_.started(placement);
    if (!detachment_) return;
    // The agents get no heartbeat meanwhile.
    recorder_.await_record(std::chrono::duration<double>(spec_.failure_timeout / 4));
    detachment_->complete(detached_text(invocation_, id_));
    detachment_.reset();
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
    if (question == request::kStatus || question == request::kStatusJson) {
      const auto show = [this, reply, as_json = question == request::kStatusJson](
                            const std::optional<LiveView>& view) {
        reply(status_text(recorder_.record(), view, as_json));
      };
      return supervisor ? supervisor->request_status(show) : show(std::nullopt);
    }
    if (question.starts_with(request::kStacks)) return answer_with_stacks(question, reply);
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

  EventLoop& loop_;
  const Invocation& invocation_;
  JobSpec spec_;                           // The hosts may change between attempts.
  std::optional<Detachment>& detachment_;  // Set until the command has returned.
  std::string id_;
  ControlServer server_;  // The record's readers ask it whether the job lives, so it comes first.
  JobRecorder recorder_;
  Input input_;
  WorkerOutput output_;
  std::optional<NodeServer> nodes_;
  std::weak_ptr<Supervisor> supervisor_;
  int restart_count_ = 0;
  int expected_slots_ = 0;
  std::vector<std::string> hosts_at_loss_;  // By rank, if the last attempt has lost a host.
  bool told_to_stop_ = false;
};

}  // namespace

Outcome run_job(EventLoop& loop, const Invocation& invocation,
                std::optional<Detachment>& detachment, Fd endpoint) {
  return Launch(loop, invocation, detachment).run(std::move(endpoint));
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
