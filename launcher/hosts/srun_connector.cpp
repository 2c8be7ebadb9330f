// One srun starts the agents of all nodes that are alike, which costs Slurm's controller a single
// step. Each agent is a task that has all that the job has on its node.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "common/error.h"
#include "common/io.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "config/hosts/allocation.h"
#include "config/hosts/host_list.h"
#include "config/hosts/slurm_details.h"
#include "config/text/values.h"
#include "launcher/hosts/call_back_connector.h"
#include "launcher/output/log.h"
#include "launcher/policy/worker_environment.h"
#include "proto/control.pb.h"
#include "proto/variables.h"

namespace hvd {
namespace {

// These variables would shape our step as the job's own tasks are shaped. An agent needs the whole
// of its node's share, and workers get them back with the launcher's other variables. In a
// heterogeneous job the names have a suffix.
// clang-format off
constexpr const char* kStepShapes[] = {
    "S*_CPUS_PER_TASK*", "SLURM_*_PER_TASK*", "SLURM_NTASKS_PER_*", "SLURM_CPUS_PER_GPU*",
    "SLURM_THREADS_PER_CORE*", "SLURM_MEM_PER_*", "SLURM_GPUS*", "SLURM_GRES*", "SLURM_*_BIND*",
    "SLURM_DISTRIBUTION*", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_STD*MODE"};
// clang-format on

// Whether the launcher runs in a Slurm batch script, outside any step.
bool in_batch_script() {
  return std::getenv("SLURMD_NODENAME") != nullptr && std::getenv("SLURM_STEP_ID") == nullptr;
}

// Whether it does, and the job has no other host than the script's node.
bool is_batch_node_alone(const JobSpec& spec) {
  return spec.hosts.size() == 1 && is_own_name(spec.hosts[0]) && in_batch_script();
}

// Returns the path of the descriptor's file, or nothing if it is not a regular file.
std::string file_behind(int fd) {
  std::error_code error;
  const std::filesystem::path path =
      std::filesystem::read_symlink(cat("/proc/self/fd/", fd), error);
  return std::filesystem::is_regular_file(path, error) ? path : "";
}

std::string node_name(const Host& host) {
  const char* own = std::getenv("SLURMD_NODENAME");
  return own != nullptr && is_own_name(host) ? own : host.name;
}

// Whether Slurm's signals for steps come to the launcher, which passes them on itself.
bool is_task() {
  return !in_batch_script() && value_of(current_environment(), "SLURM_TASK_PID") == cat(::getpid());
}

struct JobDetails {
  std::vector<SlurmNodes> groups;
  std::map<std::string, std::vector<size_t>> groups_of;  // By the name of a node.
  std::string failure;
};

// The call blocks. The controller is asked only until it has answered once.
std::shared_ptr<const JobDetails> job_details(std::chrono::seconds timeout) {
  static std::mutex mutex;
  static std::shared_ptr<const JobDetails> known;
  const std::lock_guard lock(mutex);
  if (known) return known;
  const Environment environment = current_environment();
  const std::string id = value_of(environment, "SLURM_JOB_ID");
  JobDetails details;
  try {
    if (id.empty()) reject("SLURM_JOB_ID is not set");
    const Captured answer = run_captured(
        {.arguments = {"scontrol", "--details", "show", "job", id}, .environment = environment},
        timeout);
    details.groups = parse_slurm_details(answer.output, id);
    if (details.groups.empty()) reject("it lists no node. ", last_lines(answer.errors));
    for (size_t i = 0; i < details.groups.size(); ++i) {
      for (const std::string& name : expand_names(details.groups[i].list)) {
        details.groups_of[name].push_back(i);
      }
    }
  } catch (const Error& error) {
    return std::make_shared<JobDetails>(JobDetails{.failure = error.what()});
  }
  return known = std::make_shared<JobDetails>(std::move(details));
}

// The options for a step that has all of the job's generic resources on such nodes. Without them
// it would inherit the job's request, such as one GPU for each task. --gpus is no use, because it
// gives an overlapping step one GPU on each node but the last.
std::vector<std::string> resource_options(const JobDetails& details, const SlurmNodes& nodes,
                                          bool is_relay) {
  std::vector<std::string> options;
  if (nodes.component) options.push_back(cat("--het-group=", *nodes.component));
  std::vector<std::string> unlike;
  for (const SlurmNodes& other : details.groups) {
    if (other.component == nodes.component && other.gres != nodes.gres)
      unlike.push_back(other.list);
  }
  if (is_relay || (nodes.gres.empty() && !unlike.empty())) {
    options.emplace_back("--gres=none");
  } else if (!nodes.gres.empty()) {
    options.push_back("--gres=" + nodes.gres);
    // Slurm may refuse a step because of nodes that have less, even if it does not ask for those.
    if (!unlike.empty()) options.push_back("--exclude=" + join(unlike, ","));
  }
  return options;
}

ProcessSpec srun_process(const std::vector<std::string>& nodes,
                         const std::vector<std::string>& options) {
  ProcessSpec process{
      .arguments = {"srun", "--job-name=hvdrun", cat("--nodes=", nodes.size()),
                    cat("--ntasks=", nodes.size()), "--ntasks-per-node=1",
                    "--nodelist=" + join(nodes, ","), "--cpu-bind=none", "--mpi=none",
                    "--export=ALL",
                    // The launcher decides what the loss of an agent or a node means.
                    "--kill-on-bad-exit=0", "--wait=0", "--no-kill"},
      .environment = portable_variables(current_environment()),
      // On SIGTERM, srun would kill the step even while Slurm gives it time to end.
      .signal_when_orphaned = SIGKILL};
  process.arguments.insert(process.arguments.end(), options.begin(), options.end());
  process.arguments.emplace_back("/bin/sh");
  erase_matching(process.environment, kStepShapes);
  // This is a variable, because a Slurm before 20.11 would refuse it as an option.
  process.environment["SLURM_OVERLAP"] = "1";
  return process;
}

class SrunConnector : public CallBackConnector {
 public:
  explicit SrunConnector(Request request)
      : CallBackConnector(std::move(request), node_name, is_batch_node_alone),
        step_of_(spec_.hosts.size()),
        watch_(loop_) {
    // The steps need the rest of the start timeout.
    const auto timeout = std::chrono::ceil<std::chrono::seconds>(
        std::chrono::duration<double>(spec_.connect.start_timeout / 2));
    scope_.in_background([timeout] { return job_details(timeout); },
                         [this](const auto& details) { start_steps(*details); });
  }

  void amend(pb::Prepare& command) const override {
    if (!in_batch_script()) return;
    static const std::string output = file_behind(STDOUT_FILENO);
    static const std::string errors = file_behind(STDERR_FILENO);
    pb::BatchLog& log = *command.mutable_batch_log();
    log.set_output(output);
    log.set_errors(errors);
    log.set_prefix(spec_.output.prefix);
    log.mutable_ranks()->Assign(spec_.output.ranks.begin(), spec_.output.ranks.end());
    if (!is_batch_node_alone(spec_)) return;
    // The host is this machine, where even CUDA_VISIBLE_DEVICES means what it does to the launcher.
    command.clear_inherited();
    add_variables(current_environment(), *command.mutable_inherited());
  }

  std::string last_error(int host) override {
    return step_of_[host] != nullptr ? last_lines(step_of_[host]->errors()) : "";
  }

  [[nodiscard]] bool idle() const override {
    return std::ranges::none_of(steps_, &ChildProcess::running);
  }

 private:
  void start_steps(const JobDetails& details) {
    if (!details.failure.empty() && !request_.resumes) {
      log_warning(
          cat("a node's ranks may get only some of the job's GPUs, because scontrol does "
              "not say how many it has: ",
              details.failure));
    }
    std::map<std::vector<std::string>, std::vector<int>> hosts_by_options;
    for (int host = 0; host < std::ssize(spec_.hosts); ++host) {
      if (is_awaited(host)) hosts_by_options[options_for(host, details)].push_back(host);
    }
    for (const auto& [options, hosts] : hosts_by_options) {
      try {
        retry_at_limit(std::bind_front(&SrunConnector::start_step, this, hosts, options));
      } catch (const Error& error) {
        for (const int host : hosts) fail(host, {error.what()});
      }
    }
    watch_for_exits();
  }

  [[nodiscard]] std::vector<std::string> options_for(int host, const JobDetails& details) const {
    const auto found = details.groups_of.find(node_name(spec_.hosts[host]));
    if (found == details.groups_of.end()) return {};
    const std::vector<size_t>& groups = found->second;
    if (groups.size() > 1 && !request_.resumes) {
      log_warning(cat(found->first, " is in several components of the job, and its ranks get ",
                      "only what the first has there"));
    }
    return resource_options(details, details.groups[groups.front()], request_.resumes);
  }

  void start_step(const std::vector<int>& hosts, const std::vector<std::string>& options) {
    std::vector<std::string> nodes;
    nodes.reserve(hosts.size());
    for (const int host : hosts) nodes.push_back(node_name(spec_.hosts[host]));
    ProcessSpec process = srun_process(nodes, options);
    // The end of srun ends its step. In a batch script, so does the end of the launcher.
    if (request_.outlives_launcher && !in_batch_script()) process.signal_when_orphaned = 0;
    // srun copies its standard input to every task, which keeps the secret out of any argument.
    auto [input, input_end] = make_pipe();
    write_all(input_end.get(), script("$SLURMD_NODENAME", !is_task()) + '\n');
    process.input = input.get();
    log_progress("reaching the hosts: " + shell_join(process.arguments));
    ChildProcess& step =
        steps_.emplace_back(loop_, std::move(process), [this, hosts](ExitStatus status) {
          const HostError error =
              diagnose(spec_.connect, {"srun", status, step_of_[hosts.front()]->errors()});
          for (const int host : hosts) fail(host, error);
        });
    for (const int host : hosts) step_of_[host] = &step;
  }

  // srun goes on while any task does, so only its messages tell that one has ended.
  void watch_for_exits() {
    for (ChildProcess& step : steps_) {
      const std::string errors = step.errors();
      for (const auto& [name, status] : srun_exits(errors)) {
        const auto host = awaited_host(name);
        if (host) fail(*host, diagnose(spec_.connect, {"its task", status, errors}));
      }
    }
    if (awaits_any()) watch_.start(std::chrono::milliseconds(200), [this] { watch_for_exits(); });
  }

  std::list<ChildProcess> steps_;  // The srun of each.
  std::vector<ChildProcess*> step_of_;
  Timer watch_;
};

bool detect_allocation(JobSpec& spec, const Environment& environment) {
  const auto slurm = find_slurm_allocation(environment);
  if (!slurm) return false;
  const bool has_srun = find_program("srun", environment).has_value();
  // Slurm's signals reach only steps, and it kills the rest of a batch script along with its shell.
  if (is_batch_node_alone(spec)) return has_srun;
  if (std::ranges::all_of(spec.hosts, is_own_name)) return false;
  std::set<std::string> nodes;
  for (const Host& node : slurm->hosts) nodes.insert(node.name);
  const bool allocated = std::ranges::all_of(spec.hosts, [&](const Host& host) {
    return nodes.contains(host.name) && host.user.empty() && host.port == 0;
  });
  if (allocated && !has_srun)
    log_notice("srun is not on PATH, so the hosts are reached through ssh");
  return allocated && has_srun;
}

void require_allocation(const JobSpec& /*spec*/, const Environment& environment) {
  if (find_slurm_allocation(environment)) return;
  reject("srun can start the agents only inside a Slurm allocation; use sbatch or salloc");
}

}  // namespace

// A host's other two open files are those of its TLS relay.
extern const ConnectorType kSrunConnector{.via = Via::srun,
                                          .files_per_host = 4,
                                          .detect = detect_allocation,
                                          .validate = require_allocation,
                                          .create = create_connector<SrunConnector>};

}  // namespace hvd
