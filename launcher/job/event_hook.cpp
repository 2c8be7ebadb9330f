#include "launcher/job/event_hook.h"

#include <algorithm>

#include "common/io.h"
#include "common/strings.h"
#include "launcher/history/json.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr std::array<std::string_view, 8> kKinds{
    "breakpoint", "stalled", "straggler", "restarted", "resized", "succeeded", "failed", "stopped"};
constexpr std::chrono::seconds kTimeout{60};
// The oldest give way, so that a command that hangs delays the news of the end only so long.
constexpr size_t kMaxWaiting = 4;

}  // namespace

EventHook::EventHook(EventLoop& loop, std::string command, JobRecorder& recorder)
    : loop_(loop), command_(std::move(command)), recorder_(recorder), run_(loop), timer_(loop) {
  if (!command_.empty()) recorder.listen(std::bind_front(&EventHook::on_event, this));
}

void EventHook::finish() {
  loop_.run_until([this] { return !is_running_ && inputs_.empty(); });
}

void EventHook::on_event(const JobRecord::Event& event) {
  if (std::ranges::count(kKinds, event.kind) == 0) return;
  if (inputs_.size() == kMaxWaiting) {
    log_warning("the command of --on-event is too slow, so it misses an event");
    inputs_.pop_front();
  }
  inputs_.push_back(format_json({{"version", 1},
                                 {"kind", event.kind},
                                 {"time", event.time},
                                 {"text", event.text},
                                 {"job", summary_json(recorder_.record())}}));
  // The loop first runs again when the last record is written, which the command may read.
  if (!is_running_) timer_.start(std::chrono::seconds(0), [this] { run_next(); });
}

void EventHook::run_next() {
  process_.reset();
  if (inputs_.empty()) return;
  const std::string text = std::move(inputs_.front());
  inputs_.pop_front();
  is_running_ = true;
  timer_.start(kTimeout, [this] { end_run(cat("has not finished in ", kTimeout.count(), " s")); });
  try {
    const Fd input = private_memory_file("hvdrun-event");
    if (!write_all(input.get(), text)) fail_errno("cannot write the event");
    ::lseek(input.get(), 0, SEEK_SET);
    const auto on_exit = [this](ExitStatus status) {
      const std::string said = last_lines(process_->errors());
      end_run(status.number() == 0 ? "" : cat(status.text(), said.empty() ? "" : ": ", said));
    };
    const ProcessSpec shell{.arguments = {"/bin/sh", "-c", "--", command_},
                            .environment = current_environment(),
                            .input = input.get()};
    process_ = std::make_unique<ChildProcess>(loop_, shell, run_.guard(on_exit), SIGKILL);
  } catch (const Error& error) {
    end_run(cat("cannot run: ", error.what()));
  }
}

void EventHook::end_run(const std::string& problem) {
  run_.cancel();
  is_running_ = false;
  timer_.start(std::chrono::seconds(0), [this] { run_next(); });
  if (problem.empty()) return;
  const std::string text = "the command of --on-event " + problem;
  log_warning(text);
  // A detached job's output is closed by now, so only its record can say this.
  recorder_.note("warning", text);
  if (!recorder_.record().ended) return;
  recorder_.save();
  recorder_.await_record(std::chrono::seconds(2));
}

}  // namespace hvd
