// Grid Engine, PBS and LSF limit, account for and give GPUs to only the processes that they start.
// Each has a program that starts one task of the running job on one of its hosts.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <set>

#include "common/error.h"
#include "common/io.h"
#include "common/random.h"
#include "common/resolver.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "config/hosts/allocation.h"
#include "config/text/text_file.h"
#include "config/text/values.h"
#include "launcher/hosts/call_back_connector.h"
#include "launcher/hosts/login_queue.h"
#include "launcher/output/log.h"
#include "launcher/policy/worker_environment.h"
#include "proto/control.pb.h"
#include "proto/variables.h"

namespace hvd {

extern const ConnectorType kSshConnector;

namespace {

using Words = std::vector<std::string>;

struct Scheduler {
  const char* name;
  const char* program;
  const char* job_id;  // These two are variables.
  const char* hosts;
  // Where the program is if it is not on PATH.
  std::string (*folder)(const Environment&);
  // The arguments between the program and the task's command.
  Words (*arguments)(const std::string& host, const Environment&);
  // Why the program cannot start this job's tasks, or nothing.
  std::string (*obstacle)(const Environment&);
  bool passes_input;
  const char* fix;  // For a task that has ended without an agent, and has not said why.
};

// The scheduler sets these for each task, so the launcher's must not replace them.
// clang-format off
constexpr const char* kTaskVariables[] = {
    "SGE_BINDING", "SGE_HGR_*", "SGE_JOB_SPOOL_DIR", "SGE_ARCH", "SGE_BINARY_PATH", "ARC", "QUEUE",
    "PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM", "PBS_MOMPORT", "NCPUS",
    "LSB_BIND_*", "LSF_PM_*"};
// clang-format on

std::string find_or_empty(const char* program, const std::string& folder,
                          const Environment& environment) {
  const auto found = find_program(program, environment);
  return found ? *found : find_program(cat(folder, '/', program), environment).value_or("");
}

std::string grid_engine_folder(const Environment& environment) {
  return cat(value_of(environment, "SGE_ROOT"), "/bin/", value_of(environment, "ARC"));
}

// Only a submit or an administration host may ask. Any other has to try.
std::string grid_engine_obstacle(const Environment& environment) {
  static const std::string obstacle = [&]() -> std::string {
    const std::string qconf = find_or_empty("qconf", grid_engine_folder(environment), environment);
    const std::string name = value_of(environment, "PE");
    try {
      const Captured answer =
          run_captured({.arguments = {qconf, "-sp", name}, .environment = environment},
                       std::chrono::seconds(10));
      if (!contains(join(split_words(answer.output), " "), "control_slaves FALSE")) return "";
    } catch (const Error&) {
      return "";
    }
    return cat("the parallel environment ", in_quotes(name), " has control_slaves FALSE");
  }();
  return obstacle;
}

// pbsdsh knows a host by its line in the file that PBS has written.
Words pbs_arguments(const std::string& host, const Environment& environment) {
  const Words lines = split_words(read_text_file(value_of(environment, "PBS_NODEFILE")));
  const auto line = std::ranges::find(lines, host);
  if (line == lines.end()) reject("it is not in PBS_NODEFILE");
  return {"-n", cat(line - lines.begin()), "--"};
}

std::string pbs_obstacle(const Environment& environment) {
  const std::filesystem::path file = value_of(environment, "PBS_NODEFILE");
  if (file.filename() == value_of(environment, "PBS_JOBID")) return "";
  return "PBS_NODEFILE is not the file that PBS has written";
}

constexpr Scheduler kGridEngine{
    .name = "Grid Engine",
    .program = "qrsh",
    .job_id = "JOB_ID",
    .hosts = "PE_HOSTFILE",
    .folder = grid_engine_folder,
    .arguments = [](const std::string& host,
                    const Environment&) { return Words{"-inherit", host}; },
    .obstacle = grid_engine_obstacle,
    .passes_input = true,
    .fix = "the parallel environment needs control_slaves TRUE, and the job a free slot there"};

constexpr Scheduler kPbs{
    .name = "PBS",
    .program = "pbsdsh",
    .job_id = "PBS_JOBID",
    .hosts = "PBS_NODEFILE",
    .folder = [](const Environment& all) { return value_of(all, "PBS_EXEC") + "/bin"; },
    .arguments = pbs_arguments,
    .obstacle = pbs_obstacle,
    .passes_input = false,
    .fix = "the job's error file has the cause. The host must see hvdrun and your home directory"};

constexpr Scheduler kLsf{
    .name = "LSF",
    .program = "blaunch",
    .job_id = "LSB_JOBID",
    .hosts = "LSB_MCPU_HOSTS",
    .folder = [](const Environment& all) { return value_of(all, "LSF_BINDIR"); },
    .arguments = [](const std::string& host, const Environment&) { return Words{host}; },
    .obstacle = [](const Environment&) { return std::string(); },
    .passes_input = true,
    .fix = "check that blaunch works in this job"};

bool is_in_job(const Scheduler& scheduler, const Environment& environment) {
  return !value_of(environment, scheduler.job_id).empty() &&
         !value_of(environment, scheduler.hosts).empty();
}

std::string program_of(const Scheduler& scheduler, const Environment& environment) {
  return find_or_empty(scheduler.program, scheduler.folder(environment), environment);
}

std::string find_obstacle(const Scheduler& scheduler, const Environment& environment) {
  if (program_of(scheduler, environment).empty()) return cat(scheduler.program, " is not on PATH");
  return scheduler.obstacle(environment);
}

// A file that only this user can read, for as long as the object lives. It is in the home
// directory, which the hosts of a cluster share.
class ScriptFile {
 public:
  explicit ScriptFile(const std::string& text)
      : path_(cat(value_of(current_environment(), "HOME"), "/.hvdrun-", random_hex(8))) {
    const Fd file = open_file(path_, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (write_all(file.get(), text) && ::fsync(file.get()) == 0) return;
    const std::string cause = write_error_text(errno);
    ::unlink(path_.c_str());
    fail(ErrorKind::system, "cannot write ", path_, ": ", cause);
  }
  ScriptFile(const ScriptFile&) = delete;
  ~ScriptFile() { ::unlink(path_.c_str()); }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

class TaskConnector : public CallBackConnector {
 public:
  TaskConnector(Request request, const Scheduler& scheduler)
      : CallBackConnector(std::move(request), [](const Host& host) { return host.name; }),
        scheduler_(scheduler),
        routes_(spec_.hosts.size()) {
    scope_.post([this] {
      for (int host = 0; host < std::ssize(routes_); ++host) choose_route(host);
    });
  }

  void amend(pb::Prepare& command) const override {
    Environment inherited = with_variables(command.inherited(), {});
    erase_matching(inherited, kTaskVariables);
    command.clear_inherited();
    add_variables(inherited, *command.mutable_inherited());
  }

  std::string last_error(int host) override {
    Route& route = routes_[host];
    if (route.other) return route.other->last_error(host);
    const std::string said = route.task ? last_lines(route.task->errors()) : "";
    return said.empty() ? Connector::last_error(host) : said;
  }

  [[nodiscard]] bool idle() const override {
    return std::ranges::all_of(routes_, [](const Route& route) {
      return route.other ? route.other->idle() : !route.task || !route.task->running();
    });
  }

 private:
  struct Route {
    std::optional<ScriptFile> script;
    std::optional<ChildProcess> task;
    std::optional<LoginTurn> turn;  // The request's is that of the first host alone.
    std::unique_ptr<Connector> other;
  };

  // The launcher is in the job, and so is its child. Its host may have no slot left for a task.
  void choose_route(int host) {
    const Host& wanted = spec_.hosts[host];
    if (is_own_name(wanted)) return start_without_task(host);
    scope_.in_background(
        [name = wanted.name] { return std::ranges::any_of(resolve_host(name), is_own_address); },
        [this, host](bool local) { local ? start_without_task(host) : try_task(host); });
  }

  // That connector starts a child process for this machine, and ssh for any other.
  void start_without_task(int host) {
    if (!is_awaited(host)) return;
    stop_awaiting(host);
    Request request = request_;
    request.host = host;
    request.turn = &routes_[host].turn.emplace(loop_);
    routes_[host].other = kSshConnector.create(std::move(request));
  }

  void try_task(int host) {
    if (!is_awaited(host)) return;
    try {
      start_task(host);
    } catch (const LimitReached& error) {
      on_failure(host, {error.what(), "raise it on the launcher's machine", true});
    } catch (const Error& error) {
      on_failure(host, {error.what(), "--via ssh starts the ranks outside the job"});
    }
  }

  // Grid Engine and LSF end the whole job when a task dies of a signal, but the launcher decides
  // what the loss of an agent means. So the task is a shell that outlives the agent.
  [[nodiscard]] std::string task_script(int host) const {
    return cat("trap : HUP INT TERM USR1 USR2; (", script(spec_.hosts[host].name, false),
               "); s=$?; [ $s -lt 128 ] || s=1; exit $s\n");
  }

  void start_task(int host) {
    Route& route = routes_[host];
    const std::string& name = spec_.hosts[host].name;
    ProcessSpec process{.environment = current_environment(),
                        .ignored_signals = signal_bit(SIGUSR1) | signal_bit(SIGUSR2)};
    Words& words = process.arguments = scheduler_.arguments(name, process.environment);
    words.insert(words.begin(), program_of(scheduler_, process.environment));
    words.emplace_back("/bin/sh");
    auto [input, input_end] = make_pipe();
    if (scheduler_.passes_input) {
      write_all(input_end.get(), task_script(host));
      process.input = input.get();
    } else {
      words.push_back(route.script.emplace(task_script(host)).path());
    }
    log_progress(cat("reaching ", name, ": ", shell_join(words)));
    route.task.emplace(loop_, std::move(process),
                       [this, host](ExitStatus) { on_task_ended(host); });
    // A signal to qrsh would end the whole job too. A task that nobody awaits ends by itself.
    route.task->leave_running();
  }

  void on_task_ended(int host) {
    if (!is_awaited(host)) return;
    const std::string errors = routes_[host].task.value().errors();
    // The program's status tells nothing. That of pbsdsh is 0 whatever its task has done.
    HostError error = diagnose(spec_.connect, {.program = scheduler_.program, .errors = errors});
    if (error.fix.empty()) {
      error.fix = cat(scheduler_.fix, "; --via ssh starts the ranks outside the job");
      // Grid Engine takes a moment to free the slot of a task that has ended.
      error.retryable = contains(errors, "didn't accept task");
    }
    on_failure(host, error);
  }

  void on_failure(int host, const HostError& error) {
    // A relay starts no worker, so it need not be in the job. Nor need a launcher that takes over.
    if (request_.resumes) return start_without_task(host);
    error.retryable ? retry(host, error, [this, host] { try_task(host); }) : fail(host, error);
  }

  void stop_awaiting(int host) override {
    routes_[host].script.reset();
    CallBackConnector::stop_awaiting(host);
  }

  const Scheduler& scheduler_;
  std::vector<Route> routes_;
};

bool are_allocated(const std::vector<Host>& hosts, const Scheduler& scheduler,
                   const Environment& environment) {
  std::set<std::string> names;
  try {
    const Environment only{{scheduler.hosts, value_of(environment, scheduler.hosts)}};
    const Allocation allocation = find_allocation(only, kMaxRanks).value();
    for (const Host& host : allocation.hosts) names.insert(host.name);
  } catch (const Error&) {
    return false;  // The job has its own list of hosts, as in a container that lacks the file.
  }
  return std::ranges::all_of(hosts, [&](const Host& host) {
    return is_own_name(host) || (names.contains(host.name) && host.user.empty() && host.port == 0);
  });
}

template <const Scheduler& kScheduler>
bool detect_job(JobSpec& spec, const Environment& environment) {
  if (!is_in_job(kScheduler, environment) || std::ranges::all_of(spec.hosts, is_own_name) ||
      !are_allocated(spec.hosts, kScheduler, environment)) {
    return false;
  }
  const std::string obstacle = find_obstacle(kScheduler, environment);
  if (obstacle.empty()) return true;
  log_notice(cat(obstacle, ", so the hosts are reached through ssh, outside the limits and the ",
                 "accounting of ", kScheduler.name));
  return false;
}

template <const Scheduler& kScheduler>
void require_job(const JobSpec& /*spec*/, const Environment& environment) {
  if (!is_in_job(kScheduler, environment)) {
    reject(kScheduler.program, " can start the agents only inside a parallel job of ",
           kScheduler.name, ", which sets ", kScheduler.job_id, " and ", kScheduler.hosts);
  }
  const std::string obstacle = find_obstacle(kScheduler, environment);
  if (!obstacle.empty()) reject(kScheduler.program, " cannot start the agents: ", obstacle);
}

// A host's other open files are the two of its TLS relay, and the program's standard error.
template <const Scheduler& kScheduler>
constexpr ConnectorType type_for(Via via) {
  return {.via = via,
          .files_per_host = 5,
          .detect = detect_job<kScheduler>,
          .validate = require_job<kScheduler>,
          .create = [](Connector::Request request) -> std::unique_ptr<Connector> {
            return std::make_unique<TaskConnector>(std::move(request), kScheduler);
          }};
}

}  // namespace

extern const ConnectorType kQrshConnector = type_for<kGridEngine>(Via::qrsh);
extern const ConnectorType kPbsdshConnector = type_for<kPbs>(Via::pbsdsh);
extern const ConnectorType kBlaunchConnector = type_for<kLsf>(Via::blaunch);

}  // namespace hvd
