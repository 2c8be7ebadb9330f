#include "cli/trace.h"

#include <fcntl.h>

#include <csignal>
#include <thread>

#include "cli/job_commands.h"
#include "common/io.h"
#include "common/random.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/json.h"
#include "launcher/history/store.h"
#include "launcher/monitor/trace.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kDefaultSeconds = 10;
constexpr double kMaxSeconds = 3600;
constexpr size_t kMaxFileBytes = size_t{256} << 20;
constexpr std::chrono::milliseconds kPollPeriod{50};
// An answer of this size is a sign that the agents have more.
constexpr size_t kBacklogBytes = size_t{256} << 10;
constexpr std::chrono::seconds kAnswerTimeout{15};
constexpr std::chrono::seconds kDrainTimeout{10};

// Holds Ctrl-C back while it lives, so that the first one only ends the recording.
class HeldInterrupt {
 public:
  HeldInterrupt() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    ::pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }
  HeldInterrupt(const HeldInterrupt&) = delete;
  ~HeldInterrupt() { ::pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr); }

  [[nodiscard]] bool take() const {
    const timespec at_once{};
    return ::sigtimedwait(&signals_, nullptr, &at_once) == SIGINT;
  }

 private:
  sigset_t signals_{};
};

class Recording {
 public:
  Recording(const StoredJob& job, double seconds, std::string ranks)
      : job_(job), client_(job.record), seconds_(seconds), ranks_(std::move(ranks)) {}

  // The first request throws if it gets no records.
  void begin(Trace& trace) {
    const std::optional<std::string> answer = client_.ask(question(false), kAnswerTimeout);
    if (!answer) fail_without_answer(job_, "nothing to trace");
    if (answer->starts_with(request::kRefusal)) reject(answer->substr(request::kRefusal.size()));
    trace.add(*answer);
    began_ = Clock::now();
  }

  // These two return false if the workers have ended first.
  bool record(Trace& trace, const HeldInterrupt& interrupt) {
    while (!interrupt.take() && Clock::now() - began_ < std::chrono::duration<double>(seconds_)) {
      if (!fetch(trace, false)) return false;
    }
    return true;
  }

  bool finish(Trace& trace) {
    const Clock::time_point deadline = Clock::now() + kDrainTimeout;
    do {
      if (!fetch(trace, true)) return false;
    } while (!trace.is_complete() && Clock::now() < deadline);
    return true;
  }

 private:
  [[nodiscard]] std::string question(bool stop) const {
    return cat(request::kTrace, ' ', id_, ' ', seconds_, stop ? " stop " : " go ", ranks_);
  }

  bool fetch(Trace& trace, bool stop) {
    const std::optional<std::string> answer = client_.ask(question(stop), kAnswerTimeout);
    if (!answer || answer->starts_with(request::kRefusal)) return false;
    trace.add(*answer);
    if (answer->size() < kBacklogBytes) std::this_thread::sleep_for(kPollPeriod);
    return true;
  }

  const StoredJob& job_;
  ControlClient client_;
  std::string id_ = random_hex(8);
  double seconds_;
  std::string ranks_;
  Clock::time_point began_;
};

std::string summary_text(const Trace::Summary& summary, const std::string& path, bool as_json) {
  Json clocks = Json::array();
  int64_t error = 0;
  for (const auto& [host, clock] : summary.clocks) {
    clocks.push_back({{"host", host},
                      {"offset", static_cast<double>(clock.lead()) / 1e9},
                      {"error", static_cast<double>(clock.error()) / 1e9}});
    error = std::max(error, clock.error());
  }
  if (as_json) {
    return format_json({{"file", path},
                        {"seconds", summary.seconds},
                        {"ranks", summary.ranks},
                        {"collectives", summary.collectives},
                        {"samples", summary.samples},
                        {"clocks", clocks},
                        {"warnings", summary.warnings}});
  }
  return cat(
      path, ": ", std::round(summary.seconds * 10) / 10, " s of ",
      counted(static_cast<int64_t>(summary.ranks), "rank"), ", with ",
      counted(static_cast<int64_t>(summary.collectives), "collective"), " and ",
      counted(static_cast<int64_t>(summary.samples), "stack sample"), '\n',
      clocks.size() > 1 ? cat("Each host's times are right to ", error / 1000 + 1, " us. ") : "",
      "Open it at https://ui.perfetto.dev\n");
}

Outcome record_trace(const SubcommandArguments& arguments) {
  double seconds = kDefaultSeconds;
  arguments.with("--seconds", [&](const std::string& text) {
    seconds = parse_duration(text);
    if (seconds <= 0 || seconds > kMaxSeconds)
      reject("expected more than 0 and at most ", kMaxSeconds, " seconds, not ", in_quotes(text));
  });
  std::string ranks;
  size_t count = 0;
  arguments.with("--rank", [&](const std::string& text) {
    count = parse_ranks(text).size();
    ranks = join(split_words(text), "");
  });
  const StoredJob job = find_local_job(arguments.operand, "trace", "nothing to trace");
  std::string path = cat("trace-", job.record.id, ".json");
  arguments.with("--output", [&](const std::string& text) { path = text; });

  Trace trace(kMaxFileBytes, count > 0 ? count : job.record.size);
  Recording recording(job, seconds, ranks);
  recording.begin(trace);
  std::optional<HeldInterrupt> interrupt(std::in_place);
  const Fd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
  bool is_whole = recording.record(trace, *interrupt);
  interrupt.reset();
  is_whole = is_whole && recording.finish(trace);
  Trace::Summary summary = trace.write([&](std::string_view bytes) {
    if (!write_all(file.get(), bytes))
      fail(ErrorKind::system, "cannot write ", path, ": ", write_error_text(errno));
  });
  if (!is_whole) summary.warnings.emplace_back("the workers have ended before the trace");
  for (const std::string& warning : summary.warnings) log_warning(warning);
  if (!write_all(STDOUT_FILENO, summary_text(summary, path, arguments.has("--json"))))
    fail_errno("cannot write the output");
  return {};
}

}  // namespace

Subcommand trace_subcommand() {
  return {"trace",
          "[JOB]",
          "Records a running job's collectives and Python stacks in one file for Perfetto. JOB is "
          "an id, its start, or a name.",
          {{{"--seconds"}, "", {"N"}, "Record for this long, or until Ctrl-C; 10 by default"},
           {{"-o", "--output"}, "", {"FILE"}, "Write there, and not to trace-ID.json"},
           {{"--rank"}, "", {"LIST"}, "Only these ranks, as in 0 or 0,4-7"},
           {{"--json"}, "", {}, "Print JSON"}},
          record_trace};
}

}  // namespace hvd
