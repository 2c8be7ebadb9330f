#include "cli/options.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <utility>

#include "common/strings.h"
#include "config/agent/agent_file.h"
#include "config/hosts/host_list.h"
#include "config/job/job_file.h"
#include "config/job/settings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

using Action = Invocation::Action;
using Text = const std::string&;

Option horovod(Option option) {
  option.from_horovod = true;
  return option;
}

Option in_pass(int pass, Option option) {
  option.pass = pass;
  return option;
}

Option::Apply act(Action action) {
  return [action](Invocation& in, Text) { in.action = action; };
}

Option::Apply notice(const std::string& text) {
  return [text](Invocation& in, Text) { in.notices.push_back(text); };
}

// NAME=VALUE, or NAME for the launcher's own value.
void export_variable(Invocation& in, Text text) {
  const size_t equals = text.find('=');
  const std::string name = text.substr(0, equals);
  check_variable_name(name);
  if (equals != std::string::npos) {
    in.spec.env[name] = text.substr(equals + 1);
  } else if (const char* value = std::getenv(name.c_str())) {
    in.spec.env[name] = value;
  } else {
    in.notices.push_back(cat("-x ", name, " passes nothing on, because it is not set here"));
  }
}

void apply_mpi_arguments(Invocation& in, Text text) {
  const std::vector<std::string> words = shell_split(text);
  std::vector<std::string> ignored;
  for (size_t i = 0; i < words.size(); ++i) {
    const size_t left = words.size() - i - 1;
    const bool is_hydras = words[i] == "-genv" && left >= 1 && contains(words[i + 1], "=");
    if (is_hydras || ((words[i] == "-x" || words[i] == "--x") && left >= 1)) {
      export_variable(in, words[++i]);
    } else if (words[i] == "-genv" && left >= 2) {
      export_variable(in, cat(words[i + 1], '=', words[i + 2]));
      i += 2;
    } else {
      ignored.push_back(words[i]);
    }
  }
  if (!ignored.empty()) in.notices.push_back("ignored in --mpi-args: " + shell_join(ignored));
}

void add_interfaces(Invocation& in, Text text) {
  auto& interfaces = in.spec.network.interfaces;
  // Repeats of the flag add up, but they replace a job file's.
  if (!std::exchange(in.interfaces_from_flags, true)) interfaces.clear();
  for (const std::string& item : parse_interfaces(text)) {
    if (std::ranges::count(interfaces, item) == 0) interfaces.push_back(item);
  }
}

// Either of these two replaces the other in a job file.
void set_hosts(Invocation& in, std::vector<Host> hosts) {
  in.spec.hosts = std::move(hosts);
  in.spec.elastic.discovery_script.clear();
}

void set_discovery_script(Invocation& in, Text text) {
  in.spec.elastic.discovery_script = resolve_script(text);
  in.spec.hosts.clear();
}

void set_remote_command(Invocation& in, Text text) {
  in.spec.connect.via = Via::command;
  std::vector<std::string>& command = in.spec.connect.command;
  command = shell_split(text);
  if (!command.empty()) command[0] = resolve_name_or_path(command[0]);
}

// clang-format off
std::vector<Option> job_options() {
  return {
    horovod({{"-np", "--num-proc"}, "N", "Ranks to start, or 'auto' for one in each slot (default)",
             [](Invocation& in, Text v) { in.spec.np = parse_np(v); }}),
    horovod({{"-H", "--hosts"}, "LIST", "Hosts, as in a:4,b:4 or me@gpu[01-08]",
             [](Invocation& in, Text v) { set_hosts(in, parse_host_list(v)); }, "hosts"}),
    horovod({{"-hostfile", "--hostfile"}, "FILE", "A file of hosts, with lines such as 'a slots=4'",
             [](Invocation& in, Text v) { set_hosts(in, read_host_file(v)); }, "hosts"}),
    horovod({{"--slots-per-host"}, "N", "Slots of a host that has no count (default: its GPUs)",
             [](Invocation& in, Text v) {
               in.spec.slots_per_host = parse_count(v, 1, kMaxRanksPerHost);
             }}),
    in_pass(0, {{"-f", "--file"}, "FILE", "A job file, which the other options override",
                [](Invocation& in, Text v) { read_job_file(v, in.spec, in.notices); }}),
    in_pass(1, horovod({{"--config-file"}, "FILE", "Horovod's YAML file of settings",
                        [](Invocation& in, Text v) { read_config_file(v, in.spec, in.notices); }})),
    {{"--no-oversubscribe"}, "", "Refuse to start more ranks than there are slots",
     [](Invocation& in, Text) { in.spec.oversubscribe = false; }},
    {{"--bind"}, "", "Pin each rank to its share of the cores, near its GPU",
     [](Invocation& in, Text) { in.spec.bind = true; }},
    {{"--grace-period"}, "TIME", "Between SIGTERM and SIGKILL for the workers (default 30s)",
     [](Invocation& in, Text v) { in.spec.grace_period = parse_duration(v); }},
    {{"--failure-timeout"}, "TIME", "Until a silent host counts as lost (default 30s)",
     [](Invocation& in, Text v) { in.spec.failure_timeout = parse_timeout(v); }},
    {{"--restarts"}, "N", "Run a failed job again, up to N times",
     [](Invocation& in, Text v) { in.spec.restarts = parse_count(v, 0, kMaxRestarts); }},
    {{"--name"}, "NAME", "What jobs, status, logs and stop may call the job",
     [](Invocation& in, Text v) { in.spec.name = v; }},
    {{"--detach"}, "", "Start the job in the background, and print its id",
     [](Invocation& in, Text) { in.detach = true; }},
  };
}

std::vector<Option> elastic_options() {
  return {
    horovod({{"--host-discovery-script"}, "COMMAND", "Prints the hosts on offer, one HOST[:SLOTS] a line",
             set_discovery_script, "hosts"}),
    horovod({{"--min-np", "--min-num-proc"}, "N", "The fewest ranks to go on with (default: -np)",
             [](Invocation& in, Text v) { in.spec.elastic.min_np = parse_count(v, 1, kMaxRanks); }}),
    horovod({{"--max-np", "--max-num-proc"}, "N", "The most ranks (default: every slot)",
             [](Invocation& in, Text v) { in.spec.elastic.max_np = parse_count(v, 1, kMaxRanks); }}),
    horovod({{"--elastic-timeout"}, "TIME", "For each wait for slots or workers (default 10m)",
             [](Invocation& in, Text v) {
               if (parse_duration(v) > 0) in.spec.elastic.timeout = parse_timeout(v);
             }}),
    horovod({{"--reset-limit"}, "N", "Fail rather than change ranks more than N times",
             [](Invocation& in, Text v) { in.spec.elastic.reset_limit = parse_count(v, 0, INT_MAX); }}),
    horovod({{"--blacklist-cooldown-range"}, "LO HI", "Let a blacklisted host return after this long",
             [](Invocation& in, Text v) { in.spec.elastic.cooldown = parse_cooldown(split_words(v)); }}),
  };
}

std::vector<Option> environment_options() {
  return {
    {{"-x", "--env"}, "NAME[=VALUE]", "Set a variable for the workers; repeatable", export_variable},
    {{"--workdir"}, "DIR", "Where workers start (default: this directory)",
     [](Invocation& in, Text v) {
       in.spec.workdir = resolve_path(v);
       in.spec.workdir_required = true;
     }},
    {{"--conda"}, "ENV", "Activate this conda environment on each host",
     [](Invocation& in, Text v) {
       in.spec.software.conda = resolve_name_or_path(v);
       in.spec.software.venv.clear();
     }, "software"},
    {{"--venv"}, "DIR", "Activate this virtual environment on each host",
     [](Invocation& in, Text v) {
       in.spec.software.venv = resolve_path(v);
       in.spec.software.conda.clear();
     }, "software"},
    {{"--expect"}, "FILE", "Refuse to start where packages differ from this conda or pip file",
     [](Invocation& in, Text v) { in.spec.software.expect = resolve_path(v); }},
    {{"--torch-env"}, "", "Set RANK, WORLD_SIZE, MASTER_ADDR and the rest (hvdrun's default)",
     [](Invocation& in, Text) { in.spec.torch_env = true; }, "torch-env"},
    {{"--no-torch-env"}, "", "Do not set torchrun's variables (horovodrun's default)",
     [](Invocation& in, Text) { in.spec.torch_env = false; }, "torch-env"},
  };
}

std::vector<Option> connection_options() {
  return {
    horovod({{"-p", "--ssh-port"}, "PORT", "The port of ssh on the hosts",
             [](Invocation& in, Text v) { in.spec.connect.port = parse_port(v); }}),
    horovod({{"-i", "--ssh-identity-file"}, "FILE", "The private key for ssh",
             [](Invocation& in, Text v) { in.spec.connect.identity_file = resolve_path(v); }}),
    {{"--via"}, "WAY", "ssh, agent, srun or command (default: srun in a Slurm job, else ssh)",
     [](Invocation& in, Text v) { in.spec.connect.via = parse_via(v); }},
    {{"--credentials"}, "FILE", "Your file for standing agents, from hvdrun credentials",
     [](Invocation& in, Text v) { in.spec.connect.credentials = resolve_path(v); }},
    {{"--agent-port"}, "PORT", cat("The port of standing agents (default ", kAgentPort, ')'),
     [](Invocation& in, Text v) { in.spec.connect.port = parse_port(v); }},
    {{"--remote-command"}, "COMMAND", "Use in place of ssh, as in 'kubectl exec -i {host} --'",
     set_remote_command},
    {{"--remote-hvdrun"}, "PATH", "Where hvdrun is on the other hosts",
     [](Invocation& in, Text v) { in.spec.connect.remote_hvdrun = v; }},
    horovod({{"--start-timeout"}, "TIME", "For reaching each host (default 30s)",
             [](Invocation& in, Text v) {
               if (parse_duration(v) > 0) in.spec.connect.start_timeout = parse_timeout(v);
             }}),
    horovod({{"--network-interface", "--network-interfaces"}, "LIST",
             "Use only these between hosts, as in ib0,10.1.0.0/16", add_interfaces}),
    {{"--port-range"}, "FIRST-LAST", "Listen only on these ports",
     [](Invocation& in, Text v) { in.spec.network.ports = parse_port_range(v); }},
  };
}

std::vector<Option> output_options() {
  return {
    horovod({{"--output-filename"}, "DIR", "Also write DIR/rank.N/stdout and stderr",
             [](Invocation& in, Text v) { in.spec.output.directory = resolve_path(v); }}),
    horovod({{"-prefix-timestamp", "--prefix-output-with-timestamp"}, "",
             "Put the time before each line",
             [](Invocation& in, Text) { in.spec.output.timestamps = true; }}),
    {{"--output-ranks"}, "LIST", "Show only these ranks' output, as in 0 or 0,4-7",
     [](Invocation& in, Text v) { in.spec.output.ranks = parse_ranks(v); }},
    {{"--no-prefix"}, "", "Show lines without [RANK]<stdout>:",
     [](Invocation& in, Text) { in.spec.output.prefix = false; }},
    horovod({{"--verbose"}, "", "Show each step of the launch",
             [](Invocation& in, Text) { in.verbose = true; }}),
  };
}

std::vector<Option> information_options() {
  return {
    {{"--dry-run"}, "", "Print the placement and the resolved job file, and start nothing",
     act(Action::dry_run)},
    {{"--json"}, "", "With check or --detach: print JSON",
     [](Invocation& in, Text) { in.json = true; }},
    {{"--completion"}, "SHELL", "Print the completion script for bash or zsh",
     [](Invocation& in, Text v) {
       in.action = Action::completion;
       in.shell = v;
     }},
    horovod({{"-cb", "--check-build"}, "", "Print which frameworks, GPU driver and NCCL are found",
             act(Action::check_build)}),
    horovod({{"-v", "--version"}, "", "Print the version", act(Action::version)}),
    horovod({{"-h", "--help"}, "", "Print this help", act(Action::help)}),
  };
}

std::vector<Option> compatibility_options() {
  const auto nothing = [](Invocation&, Text) {};
  return {
    horovod({{"--gloo"}, "", "The built-in controller, which is always used", nothing, "controller"}),
    horovod({{"--mpi"}, "", "Accepted; hvdrun starts the job itself",
             notice("--mpi: hvdrun starts the job itself, without mpirun"), "controller"}),
    horovod({{"--jsrun"}, "", "Accepted; hvdrun starts the job itself",
             notice("--jsrun: hvdrun starts the job itself, without jsrun"), "controller"}),
    horovod({{"--mpi-args"}, "TEXT", "Its -x and -genv are honoured, and the rest is named",
             apply_mpi_arguments}),
    horovod({{"--binding-args"}, "TEXT", "Accepted, and named as ignored",
             [](Invocation& in, Text v) { in.notices.push_back("ignored --binding-args " + v); }}),
    horovod({{"--tcp"}, "", "Set NCCL_IB_DISABLE=1",
             [](Invocation& in, Text) { in.spec.env["NCCL_IB_DISABLE"] = "1"; }}),
    horovod({{"--disable-cache"}, "", "Accepted; hvdrun keeps no cache", nothing}),
  };
}

std::vector<Option> hidden_options() {
  return {
    {{"--call-dir"}, "DIR", "", [](Invocation& in, Text v) { in.call_directory = v; }},
  };
}
// clang-format on

std::vector<Option> setting_options() {
  std::vector<Option> options;
  for (const Setting& setting : all_settings()) {
    const auto set = [&setting](Text fixed) {
      return [&setting, fixed](Invocation& in, Text value) {
        in.spec.settings[setting.path] = setting.parse(setting.is_toggle() ? fixed : value);
      };
    };
    const std::string help = setting.help.empty() ? "Sets " + setting.variable : setting.help;
    const std::string value = setting.is_toggle()                        ? ""
                              : setting.type == Setting::Type::path      ? "FILE"
                              : setting.type == Setting::Type::log_level ? "LEVEL"
                                                                         : "N";
    options.push_back(horovod({setting.flags, value, help, set("true"), setting.path}));
    if (!setting.is_toggle()) continue;
    options.push_back(horovod({setting.negations, "", "The opposite", set("false"), setting.path}));
  }
  return options;
}

}  // namespace

const std::vector<Option>& all_options() {
  static const std::vector<Option> options = [] {
    std::vector<Option> all;
    const auto add = [&](const char* group, std::vector<Option> some) {
      for (Option& option : some) all.emplace_back(std::move(option)).group = group;
    };
    add("Job", job_options());
    add(kElasticGroup, elastic_options());
    add("Environment", environment_options());
    add("Reaching hosts", connection_options());
    add("Output", output_options());
    add("Information", information_options());
    add("Settings for the workers", setting_options());
    add("For horovodrun's command lines", compatibility_options());
    add("", hidden_options());
    return all;
  }();
  return options;
}

}  // namespace hvd
