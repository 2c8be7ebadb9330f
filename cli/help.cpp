#include "cli/help.h"

#include "common/strings.h"
#include "config/job/host_options.h"
#include "config/job/job_options.h"
#include "launcher/history/json.h"

namespace hvd {
namespace {

constexpr const char* kExamples = R"(Examples:
  hvdrun -np 4 python train.py                     four ranks on this machine
  hvdrun -np 8 -H a:4,b:4 python train.py          two hosts, through ssh
  hvdrun -H a,b python train.py                    one rank for each GPU
  hvdrun python train.py                           inside a Slurm, PBS, LSF or SGE job
  hvdrun -np 4 --min-np 2 python train.py          elastic: go on when a worker dies
  hvdrun --nproc-per-node 4 train.py               any torchrun line, with one word changed
  hvdrun job.yaml -np 2                            a job file, with one value overridden
  hvdrun check -H a,b python train.py              find what would stop that job
  hvdrun bench -H a:4,b:4                          latency and bus bandwidth of those hosts
  hvdrun --detach --name resnet job.yaml           then: hvdrun status resnet

Every word from COMMAND on reaches it unchanged. The exit status is that of the first rank to
fail, 2 for a usage error, or 125 if the launcher itself fails.)";

constexpr const char* kShortHelp = R"(hvdrun starts a training job on one machine or many.

  hvdrun -np 4 python train.py                  four ranks on this machine
  hvdrun -np 8 -H a:4,b:4 python train.py       two hosts, through ssh
  hvdrun python train.py                        in a Slurm, PBS, LSF or SGE job
  hvdrun --nproc-per-node 4 train.py            any line of torchrun's
  hvdrun -np 4 --restarts 3 python train.py     start again after a failure
  hvdrun -np 4 --min-np 2 python train.py       elastic: go on with fewer ranks
  hvdrun --detach --name resnet job.yaml        a job file, in the background

Usage: hvdrun [OPTIONS] [--] COMMAND...
  -np N                    the number of ranks
  -H HOST[:SLOTS],...      the hosts; --hostfile FILE reads them from a file
  -x NAME[=VALUE]          a variable for the workers
  --dry-run                print the placement, and start nothing
  --help-all               list all options

Commands, each with its own --help:
  check  bench                            test the hosts before a job
  jobs  status  logs  stacks  trace  ui   see what a job does
  attach  wait  stop  rerun               follow, end or repeat it
  agent  credentials  pause               start workers without ssh
)";

constexpr const char* kCheckHelp = R"(Finds what would stop a job, and starts no worker.

  hvdrun check -H a,b                     can the hosts be reached, and reach each other?
  hvdrun check -H a,b python train.py     do they also have the command and its software?
  hvdrun check job.yaml --json            the same for a job file, as JSON

Usage: hvdrun check [OPTIONS] [JOB.yaml | COMMAND...]

It takes a job's options, which hvdrun --help-all lists. The exit status is 1 if a check fails.
)";

constexpr const char* kBenchHelp =
    R"(Measures the latency and bandwidth of collectives on a job's hosts.

  hvdrun bench -np 4                      on this machine
  hvdrun bench -H a:4,b:4                 on two hosts
  hvdrun bench -np 1 -- --help            list the benchmark's own options

Usage: hvdrun bench [OPTIONS] [JOB.yaml] [-- BENCHMARK OPTIONS]

It takes a job's options, which hvdrun --help-all lists.
)";

std::string format_options(const Options& options) {
  constexpr size_t kHelpColumn = 34;
  std::string text;
  const Option* previous = nullptr;
  for (const Option& option : options) {
    if (option.traits.hidden || option.all_flags().empty()) continue;
    if (previous == nullptr || previous->group != option.group) {
      text += cat('\n', option.group.empty() ? "Options" : option.group, ":\n");
    }
    previous = &option;
    const std::string flags =
        cat("  ", trim(cat(join(option.all_flags()), ' ', option.value.placeholder)));
    const bool fits = flags.size() < kHelpColumn;
    text += cat(flags, fits ? "" : "\n", std::string(kHelpColumn - (fits ? flags.size() : 0), ' '),
                plain_help(option), '\n');
  }
  return text;
}

Json options_json(const Options& options) {
  Json rows = Json::array();
  for (const Option& option : options) {
    if (option.traits.hidden) continue;
    rows.push_back({{"flags", option.all_flags()},
                    {"key", option.key},
                    {"placeholder", option.value.placeholder},
                    {"type", option.value.type},
                    {"help", option.help},
                    {"plain_help", plain_help(option)},
                    {"default", option.default_text},
                    {"group", option.group},
                    {"exclusive_group", option.traits.exclusive_group},
                    {"variable", option.traits.variable},
                    {"details", option.traits.details},
                    {"worker_variable", option.traits.worker_variable},
                    {"needs_key", option.traits.needs_key}});
  }
  return rows;
}

}  // namespace

std::string plain_help(const Option& option) {
  std::string text = option.help;
  if (!option.default_text.empty()) text += cat(" (default: ", option.default_text, ')');
  std::erase(text, '`');
  return text;
}

std::string short_help_text(const std::string& first_word) {
  return first_word == "check" ? kCheckHelp : first_word == "bench" ? kBenchHelp : kShortHelp;
}

std::string help_text(const std::string& program, const std::vector<Subcommand>& subcommands) {
  std::vector<std::string> usages{"[OPTIONS] [--] COMMAND...", "JOB.yaml [OPTIONS]",
                                  "check [OPTIONS] [JOB.yaml | COMMAND...]",
                                  "bench [OPTIONS] [JOB.yaml] [-- --help | BENCHMARK OPTIONS]"};
  for (const Subcommand& subcommand : subcommands) usages.push_back(subcommand.usage());
  std::string text = "Starts a data-parallel training job on one machine or many.\n\nUsage:\n";
  for (const std::string& usage : usages) text += cat("  ", program, ' ', usage, '\n');
  return cat(text, format_options(default_job_options()), '\n', kExamples, '\n');
}

std::string help_text(const Subcommand& subcommand) {
  return cat(subcommand.summary, "\n\nUsage:\n  hvdrun ", subcommand.usage(), '\n',
             format_options(subcommand.options_with_help()));
}

std::string option_list_json() {
  Host host;
  return format_json(
      {{"job", options_json(default_job_options())}, {"host", options_json(host_options(host))}});
}

}  // namespace hvd
