#include "cli/job_commands.h"

#include <algorithm>
#include <climits>
#include <csignal>
#include <ctime>
#include <thread>

#include "cli/attached_prompt.h"
#include "cli/liveness.h"
#include "cli/watch.h"
#include "common/address.h"
#include "common/io.h"
#include "common/lines.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/log_reader.h"
#include "launcher/history/store.h"
#include "launcher/job/run.h"
#include "launcher/monitor/log_view.h"
#include "launcher/monitor/status_view.h"
#include "launcher/output/console.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kAnswerTimeout{15};
constexpr std::chrono::seconds kStacksTimeout{60};
// The new launcher has deadlines of its own.
constexpr std::chrono::hours kTakeOverTimeout{24};
constexpr std::chrono::milliseconds kWaitPeriod{250};
constexpr const char* kAboutJob = " JOB is an id, its start, or a name.";
const Option kJson{{"--json"}, "", {}, "Print JSON"};

Outcome print_to(int fd, std::string_view text) {
  if (!was_ignored_at_start(SIGPIPE))
    std::signal(SIGPIPE, SIG_DFL);  // `| head` should end the program quietly.
  if (!write_all(fd, text)) fail_errno("cannot write the output");
  return {};
}

Outcome print(std::string_view text) {
  return print_to(STDOUT_FILENO, text);
}

std::string remote_launcher_message(const JobRecord& record, const std::string& command) {
  return cat("the launcher of job ", record.id, " is on ", record.host, "; try ssh ", record.host,
             " hvdrun ", command, ' ', record.id);
}

std::string no_answer_message(const JobRecord& record) {
  return cat("the launcher of job ", record.id, " does not answer; its process, ", record.pid,
             ", may be suspended");
}

Outcome print_end(const std::string& folder, const JobRecord& record,
                  const SubcommandArguments& arguments) {
  return print(arguments.has("--json")
                   ? status_text(load_record(folder, Ranks::read), std::nullopt, true)
                   : cat(record.id, ' ', record.state, '\n'));
}

Outcome show_jobs(const SubcommandArguments& arguments) {
  std::vector<std::string> problems;
  std::vector<JobRecord> records;
  for (StoredJob& job : list_jobs(problems)) records.push_back(std::move(job.record));
  for (const std::string& problem : problems) log_warning(problem);
  return print(jobs_text(records, arguments.has("--json")));
}

Outcome show_status(const SubcommandArguments& arguments) {
  if (arguments.has("--probe")) {
    if (!arguments.operand.empty() || arguments.has("--json") || arguments.has("--watch"))
      reject("--probe asks about this container, and takes neither a job nor --json or --watch");
    probe_liveness();
    return {};
  }
  auto [folder, record] = find_job(arguments.operand);
  if (is_active(record) && record.host != host_name()) {
    log_notice("this is only the record: " + remote_launcher_message(record, "status"));
  }
  if (arguments.has("--watch")) {
    print("");  // This sets what a closed pipe does.
    watch_job({folder, record}, arguments.has("--json"));
    return {};
  }
  if (is_active(record) && record.host == host_name()) {
    const auto answer = ControlClient(record).ask(
        arguments.has("--json") ? request::kStatusJson : request::kStatus, kAnswerTimeout);
    if (answer) return print(*answer);
    record = load_record(folder, Ranks::skip);
    if (is_active(record)) log_notice("this is only the record: " + no_answer_message(record));
  }
  return print(
      status_text(load_record(folder, Ranks::read), std::nullopt, arguments.has("--json")));
}

// Returns seconds since 1970, for a local time as `status` prints it, or for a duration before now.
double parse_moment(const std::string& text) {
  if (!contains(text, ":") && text.find('-', 1) == std::string::npos) {
    return wall_time() - parse_duration(text);
  }
  for (const char* format : {"%F %T", "%FT%T", "%F %R", "%FT%R", "%F"}) {
    std::tm local{};
    const char* end = ::strptime(text.c_str(), format, &local);
    local.tm_isdst = -1;
    if (end != nullptr && *end == 0) return static_cast<double>(std::mktime(&local));
  }
  reject("expected a duration such as 10m, or a time such as '2030-01-31 14:05', not ",
         in_quotes(text));
}

Outcome show_logs(const SubcommandArguments& arguments) {
  std::vector<int> ranks;
  arguments.with("--rank", [&](const std::string& text) { ranks = parse_ranks(text); });
  LogQuery query{.ranks = {ranks.begin(), ranks.end()}, .follow = arguments.has("--follow")};
  arguments.with("--since", [&](const std::string& text) { query.since = parse_moment(text); });
  LogView::Options shown{.merges = arguments.has("--merge")};
  arguments.with("--grep", [&](const std::string& text) { shown.pattern.emplace(text); });
  arguments.with("--tail",
                 [&](const std::string& text) { shown.tail = parse_count(text, 0, INT_MAX); });
  const StoredJob job = find_job(arguments.operand);
  const size_t size = job.record.size;
  // A job that was resized may have had more ranks than it has now.
  const bool resized =
      std::ranges::count(job.record.events, "resized", &JobRecord::Event::kind) > 0;
  for (const size_t rank : ranks) {
    if (resized || size == 0 || rank < size) continue;
    reject("--rank: job ", job.record.id, " has ", counted(size, "rank"), ", so no rank ", rank);
  }
  LogView view(std::move(shown), print);
  if (query.follow) query.on_caught_up = [&view](const JobRecord&) { view.catch_up(); };
  read_logs(job.folder, query, [&view](std::string_view bytes) { view.feed(bytes); });
  view.finish();
  return {};
}

// Starts a detached launcher, and returns once that has the job or has recorded its end.
void take_over(const std::string& folder, const char* argument = kTakeOverArgument) {
  const Captured launcher = run_captured({.arguments = {"hvdrun", argument, folder},
                                          .environment = current_environment(),
                                          .program = own_executable()},
                                         kTakeOverTimeout);
  if (launcher.status.number() == 0) {
    // Another process may have been quicker, and is about to name itself in the record.
    if (load_record(folder, Ranks::skip).can_be_taken_over) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  } else if (!read_record(folder, Ranks::skip).ended) {
    print_to(STDERR_FILENO, launcher.errors);
    throw LaunchError({.status = kLauncherStatus});
  }
}

// Each kept line goes to the stream that an attached launcher would show it on.
class StreamPrinter {
 public:
  void operator()(std::string_view bytes) {
    const std::string lines = splitter_.feed(bytes, "");
    if (!lines.empty()) console::close_prompt();
    std::string_view rest = lines;
    size_t pending = 0;  // The start of `rest` that goes to `fd_`.
    while (pending < rest.size()) {
      const size_t end = std::min(rest.find_first_of("\r\n", pending), rest.size() - 1) + 1;
      const std::string_view line = rest.substr(pending, end - pending);
      // A line end by itself is the second half of "\r\n".
      const int fd = line == "\n" ? fd_ : is_standard_output(line) ? STDOUT_FILENO : STDERR_FILENO;
      if (fd != fd_) {
        print_to(std::exchange(fd_, fd), rest.substr(0, pending));
        rest.remove_prefix(std::exchange(pending, 0));
      }
      pending += line.size();
    }
    print_to(fd_, rest);
  }

 private:
  LineSplitter splitter_;
  int fd_ = STDOUT_FILENO;
};

Outcome attach(const SubcommandArguments& arguments) {
  const StoredJob job = find_job(arguments.operand);
  if (arguments.has("--take-over") && is_active(job.record)) {
    if (!latest_launcher_state(job.folder)) {
      fail(ErrorKind::system, "job ", job.record.id, " cannot be taken over, because its workers ",
           "end with its launcher; those of a job that is started with --detach do not");
    }
    take_over(job.folder, kReplaceArgument);
  }
  AttachedPrompt prompt;
  read_logs(job.folder,
            {.follow = true,
             .take_over = [&] { take_over(job.folder); },
             .on_caught_up = std::bind_front(&AttachedPrompt::poll, &prompt)},
            StreamPrinter());
  return {.status = read_record(job.folder, Ranks::skip).status.value_or(kLauncherStatus)};
}

Outcome wait(const SubcommandArguments& arguments) {
  auto [folder, record] = find_job(arguments.operand);
  while (is_active(record) || record.can_be_taken_over) {
    record.can_be_taken_over ? take_over(folder) : std::this_thread::sleep_for(kWaitPeriod);
    record = load_record(folder, Ranks::skip);
  }
  if (record.status != 0) log_notice(record.report);
  print_end(folder, record, arguments);
  return {.status = record.status.value_or(kLauncherStatus)};
}

Outcome show_stacks(const SubcommandArguments& arguments) {
  std::string question(arguments.has("--json") ? request::kStacksJson : request::kStacks);
  arguments.with("--rank", [&](const std::string& text) {
    parse_ranks(text);
    question += ' ' + join(split_words(text), "");
  });
  const StoredJob job = find_local_job(arguments.operand, "stacks", "no stacks");
  const auto answer = ControlClient(job.record).ask(question, kStacksTimeout);
  if (!answer) fail_without_answer(job, "no stacks");
  if (answer->starts_with(request::kRefusal)) reject(answer->substr(request::kRefusal.size()));
  return print(*answer);
}

Outcome stop(const SubcommandArguments& arguments) {
  auto [folder, record] = find_job(arguments.operand);
  while (record.can_be_taken_over) {
    take_over(folder);
    record = load_record(folder, Ranks::skip);
  }
  if (is_active(record)) {
    if (record.host != host_name())
      fail(ErrorKind::system, remote_launcher_message(record, "stop"));
    ControlClient client(record);
    const bool answered =
        client.ask(arguments.has("--force") ? request::kKill : request::kStop, kAnswerTimeout)
            .has_value();
    if (answered) client.await_end();
    record = load_record(folder, Ranks::skip);
    if (!answered && is_active(record)) fail(ErrorKind::system, no_answer_message(record));
  }
  return print_end(folder, record, arguments);
}

}  // namespace

StoredJob find_local_job(const std::string& operand, const std::string& command,
                         const std::string& lack) {
  StoredJob job = find_job(operand);
  if (!is_active(job.record)) fail_without_answer(job, lack);
  if (job.record.host != host_name())
    fail(ErrorKind::system, remote_launcher_message(job.record, command));
  return job;
}

void fail_without_answer(const StoredJob& job, const std::string& lack) {
  const JobRecord record = load_record(job.folder, Ranks::skip);
  if (is_active(record)) fail(ErrorKind::system, no_answer_message(record));
  if (record.can_be_taken_over) fail(ErrorKind::system, "job ", record.id, ": ", record.report);
  reject("job ", record.id, " has ended (", record.state, "), so it has ", lack);
}

Subcommand jobs_subcommand() {
  return {"jobs", "", "Lists your running and finished jobs, oldest first.", {kJson}, show_jobs};
}

Subcommand status_subcommand() {
  return {"status",
          "[JOB]",
          cat("Shows a job's ranks, where its time went, and what it waits for.", kAboutJob),
          {kJson,
           {{"-w", "--watch"}, "", {}, "Keep it on one screen, with charts, until the job ends"},
           {{"--probe"}, "", {}, "Only exit with 0 if this container's hvdrun answers"}},
          show_status};
}

Subcommand logs_subcommand() {
  return {"logs",
          "[JOB]",
          cat("Prints a job's output.", kAboutJob),
          {{{"-f", "--follow"}, "", {}, "Go on until the job ends"},
           {{"--rank"}, "", {"LIST"}, "Only these ranks' lines, as in 0 or 0,4-7"},
           {{"--since"}, "", {"TIME"}, "Only lines from then on, as in 10m or '2030-01-31 14:05'"},
           {{"--grep"}, "", {"PATTERN"}, "Only lines that match, as with grep -E"},
           {{"--merge"}, "", {}, "Show once, with a count, what several ranks print alike"},
           {{"--tail"}, "", {"N"}, "Only the last N of those lines"}},
          show_logs};
}

Subcommand attach_subcommand() {
  return {
      "attach",
      "[JOB]",
      cat("Follows a job's output and exits with its status. It gives the prompt of a breakpoint, "
          "and takes over from a launcher that has died.",
          kAboutJob),
      {{{"--take-over"}, "", {}, "Replace the launcher even if it seems to live"}},
      attach};
}

Subcommand wait_subcommand() {
  return {"wait",
          "[JOB]",
          cat("Waits for a job's end, and exits with its status.", kAboutJob),
          {kJson},
          wait};
}

Subcommand stacks_subcommand() {
  return {"stacks",
          "[JOB]",
          cat("Prints the stack of every Python thread in a running job.", kAboutJob),
          {{{"--rank"}, "", {"LIST"}, "Only these ranks' stacks, as in 0 or 0,4-7"}, kJson},
          show_stacks};
}

Subcommand stop_subcommand() {
  return {"stop",
          "JOB",
          cat("Stops a job as SIGTERM would, and waits for its end.", kAboutJob),
          {{{"--force"}, "", {}, "Kill the workers, with no grace period"}, kJson},
          stop};
}

}  // namespace hvd
