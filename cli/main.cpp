#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "agent/agent.h"
#include "agent/container.h"
#include "cli/agent_commands.h"
#include "cli/check.h"
#include "cli/check_build.h"
#include "cli/command_line.h"
#include "cli/completion.h"
#include "cli/dry_run.h"
#include "cli/help.h"
#include "cli/init_process.h"
#include "cli/job_commands.h"
#include "cli/liveness.h"
#include "cli/outer_launcher.h"
#include "cli/pause.h"
#include "cli/preemption.h"
#include "cli/rerun.h"
#include "cli/termination_message.h"
#include "cli/trace.h"
#include "cli/ui_command.h"
#include "config/text/values.h"
#include "daemon/health.h"
#include "launcher/job/discovery.h"
#include "launcher/job/resolve.h"
#include "launcher/job/run.h"
#include "launcher/job/run_function.h"
#include "launcher/job/watchdog.h"
#include "launcher/node/node.h"
#include "launcher/output/console.h"
#include "launcher/output/log.h"
#include "proto/frames.h"

namespace hvd {
namespace {

using Action = Invocation::Action;

Outcome print(std::string text) {
  console::write(STDOUT_FILENO, std::move(text));
  return {};
}

Outcome run_line(std::vector<std::string> words, Invocation& invocation);

const std::vector<Subcommand>& all_subcommands() {
  static const auto run_again = [](std::vector<std::string> words) {
    return run_line(std::move(words), *new Invocation);  // Other threads may use it to the end.
  };
  static const std::vector<Subcommand> all{
      jobs_subcommand(),  status_subcommand(),      logs_subcommand(),  attach_subcommand(),
      wait_subcommand(),  stacks_subcommand(),      stop_subcommand(),  rerun_subcommand(run_again),
      agent_subcommand(), credentials_subcommand(), pause_subcommand(), ui_subcommand(),
      trace_subcommand(),
  };
  return all;
}

void set_up_log(const Invocation& invocation, const Environment& environment) {
  const std::string level = value_of(invocation.spec.settings, "logging.level");
  set_log_level(invocation.verbose ? "info"
                : level.empty()    ? value_of(environment, "HOROVOD_LOG_LEVEL")
                                   : level);
  for (const std::string& notice : invocation.notices) log_notice(notice);
}

// Makes an elastic job a static one on all the hosts that it could use now.
void make_static(EventLoop& loop, JobSpec& spec, const Environment& environment) {
  const std::string script = std::exchange(spec.elastic, {}).discovery_script;
  spec.np.reset();
  if (script.empty()) return;
  spec.hosts = discover_once(loop, script, Seconds(spec.connect.start_timeout));
  if (spec.hosts.empty()) reject("the discovery script lists no host now, so none can be checked");
  resolve_job(spec, environment);
}

Outcome perform(const std::string& program, Invocation& invocation) {
  const Action action = invocation.action;
  if (action == Action::help && program != "horovodrun") {
    return print(short_help_text(invocation.typed.words.at(1)));
  }
  if (action == Action::help || action == Action::help_all) {
    return print(help_text(program, all_subcommands()));
  }
  if (action == Action::version) {
    return print(cat(program == "horovodrun" ? kApiLevel : HVDRUN_VERSION, '\n'));
  }
  if (action == Action::check_build) return print(check_build_text());
  if (action == Action::completion) {
    return print(completion_script(invocation.shell, all_subcommands()));
  }
  if (action == Action::list_options) return print(option_list_json());
  if (invocation.json && action != Action::check && !invocation.detach) {
    reject("--json is only for --detach and for check and the commands of job control");
  }
  const Environment environment = current_environment();
  JobSpec& spec = invocation.spec;
  set_up_log(invocation, environment);
  if (spec.command.empty() && action != Action::check) {
    reject("there is no command to run; try ", program, " -np 2 python train.py, or ", program,
           " --help");
  }
  // horovod.run's caller cannot stop its job if it is killed.
  if (!invocation.call_directory.empty()) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (!join_outer_launcher(invocation, environment)) return {};
  if (program == "horovodrun" && !spec.torch_env && !spec.is_like_torchrun())
    spec.torch_env = false;
  resolve_job(spec, environment);
  if (action == Action::dry_run) return print(dry_run_text(spec));
  const bool has_other_nodes = spec.is_per_node && spec.nodes.count.max > 1;
  if (has_other_nodes && !invocation.after.empty()) {
    reject("--after needs one launcher for the job, and this job has one on each node");
  }
  std::optional<Detachment> detachment;
  if (action == Action::run && invocation.detach) {
    if (is_containers_command()) {
      reject("--detach would end this container and so the job; detach the container instead");
    }
    detachment.emplace();
  }
  console::start();
  EventLoop& loop = *new EventLoop;  // Other threads may post to it until the process exits.
  if (is_in_container()) answer_liveness_probes(loop);
  if (action == Action::run) {
    return has_other_nodes ? run_node(loop, invocation, detachment)
                           : run_job(loop, invocation, detachment);
  }
  if (spec.sync)
    log_notice("check copies nothing, so it finds the hosts as they are before --sync");
  if (spec.elastic.wanted()) make_static(loop, spec, environment);
  const CheckResult result = check_job(loop, spec, invocation.json);
  print(result.text);
  return {.status = result.passed ? 0 : 1};
}

Outcome run_line(std::vector<std::string> words, Invocation& invocation) {
  const std::string program = std::filesystem::path(words.at(0)).filename();
  // A worker has the variables that its own launcher has acted on.
  const bool is_worker = std::getenv(frames::kAgentVariable) != nullptr;
  words.erase(words.begin());
  invocation = parse_command_line(std::move(words), program != "horovodrun" && !is_worker);
  invocation.typed.words[0] = program;
  return perform(program, invocation);
}

Outcome take_over(const std::string& folder, bool is_forced) {
  // A user who leaves attach must not stop the job.
  std::optional<Detachment> detachment(std::in_place, /*is_cancellable=*/false);
  console::start();
  return take_over_job(*new EventLoop, folder, is_forced, detachment);
}

[[noreturn]] void launch(int argc, char** argv) noexcept {
  become_supervisor();
  Invocation invocation;
  Outcome outcome = outcome_of([&] {
    fork_if_init();
    if (argc == 2) run_internal_command(argv[1]);
    if (argc == 2 && std::string_view(argv[1]) == kHealthArgument) serve_health();
    if (argc == 2 && std::string_view(argv[1]) == kWatchdogArgument) run_watchdog();
    if (argc == 3 && std::string_view(argv[1]) == kTakeOverArgument)
      return take_over(argv[2], false);
    if (argc == 3 && std::string_view(argv[1]) == kReplaceArgument) return take_over(argv[2], true);
    const auto subcommand =
        std::ranges::find(all_subcommands(), argc > 1 ? argv[1] : "", &Subcommand::name);
    if (subcommand != all_subcommands().end()) {
      const auto arguments = subcommand->parse({argv + 2, argv + argc});
      return arguments ? subcommand->run(*arguments) : print(help_text(*subcommand));
    }
    return run_line({argv, argv + argc}, invocation);
  });
  log_outcome(outcome);
  write_termination_message(outcome);
  if (outcome.status != 0 && !invocation.call_directory.empty()) {
    const Outcome recording = outcome_of([&] {
      RunFunction::record_failure(invocation.call_directory, outcome);
      return Outcome{};
    });
    if (recording.status != 0) log_error(recording.report);
  }
  for (const int signal : {SIGINT, SIGTERM}) {
    if (!was_ignored_at_start(signal)) std::signal(signal, SIG_DFL);
  }
  const bool awaits_requeue = outcome.status != 0 && must_await_requeue();
  if (awaits_requeue) log_notice("the job is being preempted; waiting for Slurm to requeue it");
  console::flush(outcome.interrupted ? std::optional(std::chrono::seconds(1)) : std::nullopt);
  if (awaits_requeue) {
    for (;;) ::pause();
  }
  // gRPC's threads are still running, and taking them down in order would only add time.
  std::_Exit(outcome.status);
}

}  // namespace
}  // namespace hvd

int main(int argc, char** argv) {
  hvd::launch(argc, argv);
}
