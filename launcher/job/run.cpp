#include "launcher/job/run.h"

#include <csignal>

#include "common/text.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/store.h"
#include "launcher/job/detach.h"
#include "launcher/job/supervisor.h"
#include "launcher/output/console.h"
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
  Launch(EventLoop& loop, const Invocation& invocation, std::optional<Detachment> detachment)
      : loop_(loop),
        invocation_(invocation),
        spec_(invocation.spec),
        detachment_(std::move(detachment)),
        id_(new_job_id()),
        server_(loop, id_, std::bind_front(&Launch::answer, this)),
        recorder_(loop, spec_, id_, invocation.detach),
        input_(loop),
        output_(
            loop, spec_.output, recorder_.history(),
            detachment_ ? nullptr : std::make_unique<Screen>(loop, spec_.output, input_.is_open()),
            [this] { stop(SIGPIPE, "stopped, because nothing reads the output any more"); }) {}

  Outcome run() {
    handle_signals();
    copy_log_to([this](std::string_view line) { recorder_.history().append(line); });
    log_progress("this is job " + id_);
    Outcome outcome = outcome_of([this] { return run_attempts(); });
    output_.close();
    log_outcome(outcome);
    copy_log_to(nullptr);
    recorder_.finish(outcome);
    return outcome;
  }

 private:
  Outcome run_attempts() {
    if (detachment_) recorder_.require_record();
    output_.open();
    for (int attempt = 1;; ++attempt) {
      Outcome outcome = run_attempt();
      if (outcome.status == 0 || outcome.interrupted || told_to_stop_ || attempt > spec_.restarts) {
        return outcome;
      }
      log_outcome(outcome);
      log_notice(cat("restarting the job: attempt ", attempt + 1, " of ", spec_.restarts + 1));
      recorder_.restarting(outcome.report);
      bool elapsed = false;
      Timer pause(loop_);
      pause.start(outcome.host_lost ? pause_after_loss(spec_) : kRestartPause,
                  [&elapsed] { elapsed = true; });
      loop_.run_until([&elapsed] { return elapsed; });
    }
  }

  Outcome run_attempt() {
    const auto supervisor =
        std::make_shared<Supervisor>(JobContext{.loop = loop_,
                                                .spec = spec_,
                                                .recorder = recorder_,
                                                .input = input_,
                                                .output = output_,
                                                .function_directory = invocation_.call_directory,
                                                .on_start = std::bind_front(&Launch::begin, this)});
    supervisor->prepare();
    supervisor_ = supervisor;
    return supervisor->run();
  }

  void begin(const Placement& placement) {
    output_.begin_attempt(placement.size());
    recorder_.started(placement);
    if (!detachment_) return;
    // The agents get no heartbeat meanwhile.
    recorder_.await_record(std::chrono::duration<double>(spec_.failure_timeout / 4));
    detachment_->complete((invocation_.json ? cat(R"({"id": ")", id_, R"("})") : id_) + '\n');
    detachment_.reset();
  }

  void handle_signals() {
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
      // horovod.run stops its launcher with SIGTERM, whatever the caller's own process ignores.
      const bool is_needed = signal == SIGTERM && !invocation_.call_directory.empty();
      if (was_ignored_at_start(signal) && !is_needed) continue;
      loop_.on_signal(signal,
                      [this, signal] { ask_to_stop(signal, "stopped by " + signal_name(signal)); });
    }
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
    if (question != request::kStop && question != request::kKill) return;
    reply("");
    ask_to_stop(SIGTERM, "stopped by hvdrun stop");
    if (question == request::kKill) supervisor->kill();
  }

  EventLoop& loop_;
  const Invocation& invocation_;
  const JobSpec& spec_;
  std::optional<Detachment> detachment_;  // Set until the command has returned.
  std::string id_;
  ControlServer server_;  // The record's readers ask it whether the job lives, so it comes first.
  JobRecorder recorder_;
  Input input_;
  WorkerOutput output_;
  std::weak_ptr<Supervisor> supervisor_;
  bool told_to_stop_ = false;
};

}  // namespace

Outcome run_job(const Invocation& invocation) {
  std::optional<Detachment> detachment;
  if (invocation.detach) detachment.emplace();
  console::start();
  EventLoop& loop = *new EventLoop;  // Other threads may post to it until the process exits.
  return Launch(loop, invocation, std::move(detachment)).run();
}

}  // namespace hvd
