#include "config/job/job_options.h"

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "config/agent/agent_file.h"
#include "config/job/host_options.h"
#include "config/job/job_file.h"
#include "config/job/settings.h"
#include "config/job/torchrun_options.h"
#include "config/options/value_types.h"

namespace hvd {
namespace {

using Action = Invocation::Action;
using Input = const OptionInput&;
using Priority = Option::Priority;
using Text = const std::string&;

// The text is NAME=VALUE, or NAME for the launcher's own value.
void export_variable(Invocation& invocation, Text text) {
  const size_t equals = text.find('=');
  const std::string name = text.substr(0, equals);
  check_variable_name(name);
  if (equals != std::string::npos) {
    invocation.spec.env[name] = text.substr(equals + 1);
  } else if (const char* value = std::getenv(name.c_str())) {
    invocation.spec.env[name] = value;
  } else {
    invocation.notices.push_back(
        cat("-x ", name, " passes nothing on, because it is not set here"));
  }
}

void read_variables(const Yaml& node, Environment& variables) {
  for (const auto& [name, value] :
       node.expect(Yaml::Kind::map, "a mapping of NAME: value").entries) {
    name->read("a name", check_variable_name);
    if (value->kind == Yaml::Kind::null) {
      reject(name->location, ": ", in_quotes(name->text), " has no value; write NAME: value, with ",
             "a blank after the colon, and put '', '~' or 'null' in quotes");
    }
    variables[name->text] = text_of(*value, "text (put it in quotes)");
  }
}

std::vector<std::string> read_command(Input input) {
  return list_of(input.node, shell_split);
}

std::vector<int> read_ranks(Input input) {
  return parse_list(input, parse_ranks);
}

double parse_fraction(Text text) {
  const double value = parse_real(text).value_or(-1);
  if (value < 0 || value > 1) reject("expected a number from 0 to 1, not ", in_quotes(text));
  return value;
}

JobSpec::Elastic::Cooldown read_cooldown(Input input) {
  const std::vector<std::string> ends = list_of(input.node, split_words);
  return prefix_errors(input.node.location, [&] { return parse_cooldown(ends); });
}

// As in Horovod, a zero in a flag or a variable counts as not given.
OptionValue horovod_timeout_value(double& seconds) {
  OptionValue value = duration_value(seconds, parse_timeout);
  value.set = [&seconds, set = value.set](Input input) {
    const double given = input.node.read("a duration", parse_duration);
    if (given == 0 && input.source != Source::file) return;
    if (input.source != Source::variable) return set(input);
    seconds = std::max(given, kMinTimeout);
  };
  return value;
}

OptionValue environment_value(Invocation& invocation) {
  const auto set = [&invocation](Input input) {
    if (input.source == Source::file) return read_variables(input.node, invocation.spec.env);
    input.node.read("text", [&](Text text) { export_variable(invocation, text); });
  };
  const auto format = [&invocation] {
    std::string block;
    for (const auto& [name, value] : invocation.spec.env) {
      block += cat("\n  ", yaml_quote(name), ": ", yaml_quote(value));
    }
    return block;
  };
  return {"NAME[=VALUE]", "variables", set, format};
}

OptionValue remote_command_value(JobSpec::Connect& connect) {
  return field_value(connect.command, "COMMAND", "words", [&connect](Input input) {
    std::vector<std::string> words = read_command(input);
    // The flag overrides an earlier choice of `via`, but the key leaves the file's own choice.
    if (input.source == Source::flag) connect.via = Via::command;
    if (words.empty()) return words;
    if (connect.via == Via::unset) connect.via = Via::command;
    words[0] = prefix_errors(input.node.location,
                             [&] { return resolve_name_or_path(words[0], input.folder); });
    return words;
  });
}

// Repeats of the flag add up, but they replace a job file's list.
OptionValue interfaces_value(std::vector<std::string>& interfaces) {
  return field_value(interfaces, "LIST", "words", [&interfaces](Input input) {
    std::vector<std::string> all = input.repeated ? interfaces : std::vector<std::string>();
    for (const std::string& item : parse_list(input, parse_interfaces)) {
      if (std::ranges::count(all, item) == 0) all.push_back(item);
    }
    return all;
  });
}

OptionValue mpi_arguments_value(Invocation& invocation) {
  return action_value("TEXT", [&invocation](Text text) {
    const std::vector<std::string> words = shell_split(text);
    std::vector<std::string> ignored;
    for (size_t i = 0; i < words.size(); ++i) {
      const size_t left = words.size() - i - 1;
      const bool is_assignment = words[i] == "-genv" && left >= 1 && contains(words[i + 1], "=");
      if (is_assignment || ((words[i] == "-x" || words[i] == "--x") && left >= 1)) {
        export_variable(invocation, words[++i]);
      } else if (words[i] == "-genv" && left >= 2) {
        export_variable(invocation, cat(words[i + 1], '=', words[i + 2]));
        i += 2;
      } else {
        ignored.push_back(words[i]);
      }
    }
    if (ignored.empty()) return;
    invocation.notices.push_back("ignored in --mpi-args: " + shell_join(ignored));
  });
}

OptionValue controller_value(Invocation& invocation) {
  const auto check = [&invocation](Text name) {
    if (lower_case(name) == "gloo") return;
    if (lower_case(name) != "mpi") reject("expected gloo or mpi, not ", in_quotes(name));
    invocation.notices.emplace_back("controller mpi: hvdrun starts the job itself, without mpirun");
  };
  return action_value("", check, "controller");
}

// The errors of `read` start with the file's name, and need not name the flag.
OptionValue file_value(Invocation& in, void (*read)(Text, Invocation&)) {
  return {"FILE", "", [&in, read](Input input) { read(input.node.text, in); }};
}

OptionValue chooses(Invocation& in, Action action) {
  return action_value("", [&in, action](Text) { in.action = action; });
}

// format_job_file() leaves such a key out, because other keys then hold its value.
OptionValue unformatted(OptionValue value) {
  value.format = nullptr;
  return value;
}

Option encrypt_option(JobSpec& spec) {
  Option row =
      setting(spec, SettingType::toggle, {"--encrypt"}, "network.encrypt", "HVDRUN_ENCRYPT",
              {.details = "It is on by default. Without it they are still "
                          "[authenticated](runtime.md#encryption). NCCL's traffic is neither."},
              "Encrypt CPU tensors between hosts");
  row.traits.horovod = false;
  return row;
}

// A script may change its directory before it looks for snapshots, so the path is made absolute.
Option snapshot_dir_option(JobSpec& spec) {
  Option row =
      setting(spec, SettingType::path, {"--snapshot-dir"}, "snapshots.dir", "HVDRUN_SNAPSHOT_DIR",
              {.details = "See [Snapshots](snapshots.md#elastic-states)."},
              "Keep the commits of `hvd.elastic` there, and go on from the newest");
  row.value.placeholder = "DIR";
  row.value.set = [&spec](Input input) {
    spec.settings["snapshots.dir"] =
        input.node.read("a path", [&](Text text) { return resolve_path(text, input.folder); });
  };
  row.traits.horovod = false;
  return row;
}

Option snapshot_interval_option(JobSpec& spec) {
  Option row = setting(spec, SettingType::real, {"--snapshot-interval"}, "snapshots.interval",
                       "HVDRUN_SNAPSHOT_INTERVAL",
                       {.details = "The newest is also written when the job ends."},
                       "Between two writes of snapshots to their directory");
  row.value.placeholder = "TIME";
  row.value.type = "duration";
  row.value.set = [&spec](Input input) {
    spec.settings["snapshots.interval"] = cat(input.node.read("a duration", parse_duration));
  };
  row.default_text = "1m";
  row.traits.horovod = false;
  return row;
}

Option replace_gloo_option(JobSpec& spec) {
  Option row = setting(spec, SettingType::toggle, {"--replace-gloo"}, "replace_gloo",
                       "HVDRUN_REPLACE_GLOO", {.details = "See [the back end](torch-backend.md)."},
                       "Give our back end to a PyTorch script that asks for Gloo");
  row.traits.horovod = false;
  return row;
}

// A row is {flags, key, value, help, default, {traits}}. The last two are optional.
// clang-format off
Options job_group(Invocation& in) {
  JobSpec& spec = in.spec;
  const auto drop_discovery = [&spec] { spec.elastic.discovery_script.clear(); };
  return {
    {{}, "version", version_value(), "The version of this format", "1"},
    {{}, "command", field_value(spec.command, "", "words", read_command),
     "A list of words, or a string that is split as a shell would but never expanded", "",
     {.details = R"(For pipes or `$VARIABLES`, write `[sh, -c, "..."]`.)"}},
    {{"-np", "--num-proc"}, "np", scalar_value(spec.np, "N", "a whole number or auto", "np", parse_np),
     "Ranks to start", "`auto`, one for each slot", {.horovod = true}},
    {{"-H", "--hosts"}, "hosts", host_list_value(spec.hosts).then(drop_discovery),
     "Hosts, as in `a:4,b:4` or `me@gpu[01-08]`", "the scheduler's allocation, else this machine",
     {.horovod = true, .exclusive_group = "hosts", .details = "See [Hosts](#hosts). The key also takes [a list](job-files.md#hosts)."}},
    {{"-hostfile", "--hostfile"}, "hostfile", host_file_value(spec.hosts).then(drop_discovery),
     "A file with a host on each line, as in `a slots=4`", "", {.horovod = true, .exclusive_group = "hosts"}},
    {{"--slots-per-host"}, "slots_per_host", unformatted(count_value(spec.slots_per_host, 1, kMaxRanksPerHost)),
     "The slots of a host that has no count", "its GPUs",
     {.horovod = true, .details = "It also replaces a scheduler's counts."}},
    {{"-f", "--file"}, "", file_value(in, read_job_file),
     "A job file, which the other options override", "",
     {.priority = Priority::job_file, .details = "A command on the line replaces the file's."}},
    {{"--config-file"}, "", file_value(in, read_config_file),
     "Horovod's YAML file of settings", "",
     {.horovod = true, .priority = Priority::config_file,
      .details = "An unknown key is named and ignored."}},
    {{}, "oversubscribe", switch_value(spec.oversubscribe),
     "Refuse more ranks than slots (in a file: `false`)", "", {.negations = {"--no-oversubscribe"}}},
    {{"--queue"}, "queue", switch_value(spec.queue),
     "Wait for slots on standing agents, first come first served", "", {.details = "See [Queueing](../guides/queueing.md)."}},
    {{"--bind"}, "bind", switch_value(spec.bind),
     "Pin each rank to its share of the cores, near its GPU", "", {.details = "See [Cores](#cores)."}},
    {{"--grace-period"}, "grace_period", duration_value(spec.grace_period),
     "Between SIGTERM and SIGKILL for the workers", "30s"},
    {{"--failure-timeout"}, "failure_timeout", duration_value(spec.failure_timeout, parse_timeout),
     "Until a silent host counts as lost", "30s"},
    {{"--orphan-timeout"}, "orphan_timeout", duration_value(spec.orphan_timeout),
     "How long workers go on without their launcher", "10m, or 24h with --detach",
     {.details = "See [Lost connections and launchers](job-control.md#lost-connections-and-launchers)."}},
    {{"--restarts"}, "restarts", count_value(spec.restarts, 0, kMaxRestarts),
     "How many times to run a failed job again", "0", {.details = "See [Restarts](job-control.md#restarts)."}},
    {{"--reboot-timeout"}, "reboot_timeout", duration_value(spec.reboot_timeout),
     "How long a restart waits for a host to come back", "10m"},
    {{"--burn-in"}, "burn_in.enabled", switch_value(spec.burn_in.enabled),
     "Test hosts for speed and right results: in `check`, or before they get workers", "",
     {.details = "See [Burn-in](burn-in.md)."}},
    {{"--burn-in-threshold"}, "burn_in.threshold", scalar_value(spec.burn_in.threshold, "SHARE", "a number", "fraction", parse_fraction),
     "A host is slow below this share of the typical rate", "0.6"},
    {{}, "warm_start", switch_value(spec.warm_start),
     "Start each later worker as a new process (in a file: `false`)", "",
     {.negations = {"--no-warm-start"}, .details = "See [Warm starts](warm-starts.md)."}},
    snapshot_dir_option(spec),
    snapshot_interval_option(spec),
    {{"--name"}, "name", text_value(spec.name, "NAME"),
     "What `jobs`, `status`, `logs` and `stop` may call the job"},
    {{"--detach"}, "", switch_value(in.detach),
     "Start the job in the background, and print its id", "", {.details = "See [Job control](job-control.md)."}},
    {{"--after"}, "", text_value(in.after, "JOB"),
     "Start only when that job has succeeded", "", {.details = "See [One job after another](job-control.md#one-job-after-another)."}},
    {{"--on-event"}, "on_event", text_value(spec.on_event, "COMMAND"),
     "Run a shell command at each stall, restart, reset and end", "", {.details = "See [Events](job-control.md#events)."}},
    {{"--metrics"}, "metrics", metrics_value(spec.metrics),
     "Serve Prometheus metrics there", "", {.details = "See [Metrics](metrics.md)."}},
    {{"--straggler-time"}, "straggler_time", duration_value(spec.straggler_time),
     "Name a rank that has been slower than the others for this long; 0 is never", "1m"},
    {{"--call-dir"}, "", text_value(in.call_directory, "DIR"),
     "Where `horovod.run` keeps its function and results", "", {.hidden = true}},
  };
}

Options elastic_group(JobSpec& spec) {
  JobSpec::Elastic& elastic = spec.elastic;
  return {
    {{"--host-discovery-script"}, "elastic.discovery_script",
     path_value(elastic.discovery_script, "COMMAND", resolve_script).then([&spec] { spec.hosts.clear(); }),
     "Makes the job elastic, and prints its hosts, one `HOST[:SLOTS]` a line", "",
     {.horovod = true, .exclusive_group = "hosts",
      .details = "It is a script or a shell command. See [Elastic jobs](elastic.md)."}},
    {{"--min-np", "--min-num-proc"}, "elastic.min_np", count_value(elastic.min_np, 1, kMaxRanks),
     "Makes the job elastic, with at least this many ranks", "`-np`",
     {.horovod = true, .details = "`-np` is then the slots needed to start."}},
    {{"--max-np", "--max-num-proc"}, "elastic.max_np", count_value(elastic.max_np, 1, kMaxRanks),
     "The most ranks", "every slot", {.horovod = true}},
    {{}, "elastic.slots_per_host", count_value(spec.slots_per_host, 1, kMaxRanksPerHost),
     "The same as `slots_per_host`"},
    {{"--elastic-timeout"}, "elastic.timeout", horovod_timeout_value(elastic.timeout),
     "For each wait for slots or workers", "10m",
     {.horovod = true, .variable = "HOROVOD_ELASTIC_TIMEOUT"}},
    {{"--reset-limit"}, "elastic.reset_limit", count_value(elastic.reset_limit, 0, INT_MAX),
     "How many times the ranks may change", "any number", {.horovod = true}},
    {{"--blacklist-cooldown-range"}, "elastic.cooldown_range", field_value(elastic.cooldown, "LO HI", "cooldown", read_cooldown),
     "Let any host that is lost or keeps failing return after this long", "5s to 1m if lost, else never",
     {.horovod = true, .details = "Both are within 1 s to 1 h. The key takes `[10s, 5m]`."}},
    {{"--drop-stragglers"}, "elastic.drop_stragglers", switch_value(elastic.drop_stragglers),
     "Go on without a straggler's host, if `--min-np` allows", ""},
  };
}

Options environment_group(Invocation& in) {
  JobSpec& spec = in.spec;
  JobSpec::Software& software = spec.software;
  const char* see_software = "See [Software](job-files.md#software).";
  return {
    {{"-x", "--env"}, "env", environment_value(in),
     "Set a variable for the workers, or pass on the launcher's; repeatable", "", {.details = "The key takes a mapping."}},
    {{"--workdir"}, "workdir", path_value(spec.workdir, "DIR").then([&spec] { spec.workdir_required = true; }),
     "Where workers start", "this directory, or the job file's",
     {.details = "It must exist on every host. A host that lacks the default uses its home directory, with a warning."}},
    {{"--sync"}, "sync", switch_value(spec.sync),
     "Copy that directory to hosts that do not share it, without what git ignores", "", {.details = "See [Copying your code](../guides/sync.md)."}},
    {{"--conda"}, "software.conda", path_value(software.conda, "ENV", resolve_name_or_path).then([&software] { software.venv.clear(); }),
     "Activate this conda environment on each host", "",
     {.exclusive_group = "software", .details = see_software}},
    {{"--venv"}, "software.venv", path_value(software.venv, "DIR").then([&software] { software.conda.clear(); }),
     "Activate this virtual environment on each host", "",
     {.exclusive_group = "software", .details = see_software}},
    {{"--expect"}, "software.expect", path_value(software.expect, "FILE"),
     "Refuse to start where packages differ from this conda or pip file", "", {.details = see_software}},
    {{"--torch-env"}, "torch_env", switch_value(spec.torch_env),
     "Set torchrun's variables, such as `RANK`", "on, except for `horovodrun` and `horovod.run`",
     {.negations = {"--no-torch-env"},
      .details = "DDP, Accelerate and Transformers scripts form one job by [them](#the-workers-variables). "
                 "With this flag an elastic job is [restarted at each new size](torchrun.md#nodes-that-come-and-go)."}},
    replace_gloo_option(spec),
    {{}, "inject", switch_value(spec.inject),
     "Load nothing into Python workers (in a file: `false`)", "",
     {.negations = {"--no-inject"}, .details = "See [what is loaded](stalls.md#what-is-loaded-into-a-worker)."}},
  };
}

Options connection_group(JobSpec& spec) {
  JobSpec::Connect& connect = spec.connect;
  return {
    {{"--via"}, "connect.via", scalar_value(connect.via, "WAY", "a way to reach hosts", "enum " + join(via_names(), " "), parse_via),
     cat("One of `", join(via_names(), "`, `"), '`'), "The scheduler's own in its job, else `ssh`", {.details = "See [Slurm](slurm.md), [other schedulers](schedulers.md) and [standing agents](agents.md)."}},
    {{"-p", "--ssh-port"}, "connect.port", port_value(connect.port),
     "The port of ssh, for hosts without their own", "", {.horovod = true}},
    {{"-i", "--ssh-identity-file"}, "connect.identity_file", path_value(connect.identity_file, "FILE"),
     "The private key for ssh", "", {.horovod = true}},
    {{"--credentials"}, "connect.credentials", path_value(connect.credentials, "FILE"),
     "Your file for standing agents", "`~/.config/hvdrun/user.pem`",
     {.details = "It implies [`--via agent`](agents.md#launching)."}},
    {{"--agent-port"}, "", port_value(connect.port),
     "The port of standing agents, for hosts without their own", cat(kAgentPort), {.details = "Its key is `connect.port` too."}},
    {{"--remote-command"}, "connect.command", remote_command_value(connect),
     "A substitute for ssh, such as `kubectl exec -i {host} --`", "",
     {.details = "`{host}` stands for the host, which otherwise goes last. The command must pass its "
                 "standard input and output through. See [Kubernetes](kubernetes.md)."}},
    {{"--remote-hvdrun"}, "connect.remote_hvdrun", text_value(connect.remote_hvdrun, "PATH"),
     "Where other hosts have `hvdrun`", "the launcher's own path, then their `PATH`"},
    {{"--start-timeout"}, "connect.start_timeout", horovod_timeout_value(connect.start_timeout),
     "For reaching each host", "30s",
     {.horovod = true, .variable = "HOROVOD_START_TIMEOUT",
      .details = "Until then, a name that does not resolve or a refused connection is tried again."}},
    {{"--network-interface", "--network-interfaces"}, "network.interfaces", interfaces_value(spec.network.interfaces),
     "Use only these between hosts, as in `ib0,10.1.0.0/16`; repeatable", "",
     {.horovod = true, .details = "Each host uses any of them that it has."}},
    {{"--port-range"}, "network.port_range", scalar_value(spec.network.ports, "FIRST-LAST", "a range of ports", "ports", parse_port_range),
     "Listen only on these ports, as in `20000-20100`", "",
     {.details = "A host needs one for each of its ranks, and one more if the script also uses "
                 "`torch.distributed`, and one for [snapshots](snapshots.md). A job of hundreds of hosts [starts faster](control-plane.md#tables) "
                 "with 1,000 or more. It does not bind NCCL's or Gloo's own ports."}},
    encrypt_option(spec),
  };
}

Options output_group(Invocation& in) {
  JobSpec::Output& output = in.spec.output;
  return {
    {{"--output-filename"}, "output.directory", path_value(output.directory, "DIR"),
     "Also write `rank.N/stdout` and `stderr` in this directory", "", {.horovod = true}},
    {{"-prefix-timestamp", "--prefix-output-with-timestamp"}, "output.timestamps", switch_value(output.timestamps),
     "Put the time before each line", "", {.horovod = true}},
    {{}, "output.prefix", switch_value(output.prefix),
     "Show lines without `[RANK]<stdout>:` (in a file: `false`)", "", {.negations = {"--no-prefix"}}},
    {{"--output-ranks"}, "output.ranks", field_value(output.ranks, "LIST", "ranks", read_ranks),
     "Show only these ranks' output, as in `0` or `0,4-7`"},
    {{"--verbose"}, "", switch_value(in.verbose), "Show each step of the launch", "", {.horovod = true}},
  };
}

Options information_group(Invocation& in) {
  return {
    {{"--dry-run"}, "", chooses(in, Action::dry_run),
     "Print the placement and the resolved job file, and contact no other host"},
    {{"--json"}, "", switch_value(in.json), "With `check` or `--detach`: print JSON"},
    {{"--completion"}, "", text_value(in.shell, "SHELL").then([&in] { in.action = Action::completion; }),
     "Print the completion script for `bash` or `zsh`", "",
     {.details = R"md(Add `eval "$(hvdrun --completion bash)"` to `~/.bashrc`, or the same for zsh after `compinit`.)md"}},
    {{"-cb", "--check-build"}, "", chooses(in, Action::check_build),
     "Print which frameworks, GPU driver and NCCL are found", "", {.horovod = true}},
    {{"-v", "--version"}, "", chooses(in, Action::version), "Print the version", "",
     {.horovod = true, .details = "`horovodrun` prints the API level, 0.28.1."}},
    {{"-h", "--help"}, "", chooses(in, Action::help), "Print a screen of help", "",
     {.horovod = true, .details = "`horovodrun` lists all options."}},
    {{"--help-all"}, "", chooses(in, Action::help_all), "List all options"},
    {{"--list-options"}, "", chooses(in, Action::list_options),
     "Print this table as JSON, for scripts/generate", "", {.hidden = true}},
  };
}

Options settings_group(Invocation& in) {
  using enum SettingType;
  JobSpec& spec = in.spec;
  const Option::Traits if_autotuning{.needs_key = "autotune.enabled"};
  return {
    {{}, "controller", controller_value(in), "`gloo` or `mpi`, as in `--config-file`; hvdrun always uses its own"},
    setting(spec, megabytes, {"--fusion-threshold-mb"}, "params.fusion_threshold_mb", "HOROVOD_FUSION_THRESHOLD",
            {.details = "The variable is in bytes."}, "Most MiB in one fused batch of tensors"),
    setting(spec, real, {"--cycle-time-ms"}, "params.cycle_time_ms", "HOROVOD_CYCLE_TIME"),
    setting(spec, integer, {"--cache-capacity"}, "params.cache_capacity", "HOROVOD_CACHE_CAPACITY"),
    setting(spec, toggle, {"--hierarchical-allreduce"}, "params.hierarchical_allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE"),
    setting(spec, toggle, {"--hierarchical-allgather"}, "params.hierarchical_allgather", "HOROVOD_HIERARCHICAL_ALLGATHER"),
    setting(spec, toggle, {"--torus-allreduce"}, "params.torus_allreduce", "HOROVOD_TORUS_ALLREDUCE"),
    setting(spec, toggle, {"--autotune"}, "autotune.enabled", "HOROVOD_AUTOTUNE", if_autotuning),
    setting(spec, path, {"--autotune-log-file"}, "autotune.log_file", "HOROVOD_AUTOTUNE_LOG", if_autotuning),
    setting(spec, integer, {"--autotune-warmup-samples"}, "autotune.warmup_samples",
            "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", if_autotuning),
    setting(spec, integer, {"--autotune-steps-per-sample"}, "autotune.steps_per_sample",
            "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", if_autotuning),
    setting(spec, integer, {"--autotune-bayes-opt-max-samples"}, "autotune.bayes_opt_max_samples",
            "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", if_autotuning),
    setting(spec, fraction, {"--autotune-gaussian-process-noise"}, "autotune.gaussian_process_noise",
            "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", if_autotuning),
    setting(spec, path, {"--timeline-filename"}, "timeline.filename", "HOROVOD_TIMELINE",
            {}, "Write a timeline of the operations to this file"),
    setting(spec, toggle, {"--timeline-mark-cycles"}, "timeline.mark_cycles", "HOROVOD_TIMELINE_MARK_CYCLES",
            {.needs_key = "timeline.filename"}),
    setting(spec, negated_toggle, {"--stall-check"}, "stall_check.enabled", "HOROVOD_STALL_CHECK_DISABLE",
            {}, "Report operations that some ranks never start"),
    setting(spec, integer, {"--stall-check-warning-time-seconds"}, "stall_check.warning_time_seconds",
            "HOROVOD_STALL_CHECK_TIME_SECONDS", {}, "Seconds until a stall is reported"),
    setting(spec, integer, {"--stall-check-shutdown-time-seconds"}, "stall_check.shutdown_time_seconds",
            "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", {}, "Seconds until a stall ends the job; 0 is never"),
    setting(spec, toggle, {"--mpi-threads-disable"}, "library_options.mpi_threads_disable", "HOROVOD_MPI_THREADS_DISABLE"),
    setting(spec, integer, {"--num-nccl-streams"}, "library_options.num_nccl_streams", "HOROVOD_NUM_NCCL_STREAMS"),
    setting(spec, integer, {"--thread-affinity"}, "library_options.thread_affinity", "HOROVOD_THREAD_AFFINITY"),
    setting(spec, integer, {"--gloo-timeout-seconds"}, "library_options.gloo_timeout_seconds", "HOROVOD_GLOO_TIMEOUT_SECONDS"),
    setting(spec, level, {"--log-level"}, "logging.level", "HOROVOD_LOG_LEVEL",
            {.details = "It is also the launcher's own level."}, "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL"),
    setting(spec, negated_toggle, {"--log-with-timestamp", "--no-log-hide-timestamp"}, "logging.with_timestamp",
            "HOROVOD_LOG_HIDE_TIME", {.negations = {"--log-without-timestamp", "--log-hide-timestamp"}}),
  };
}

Options horovodrun_group(Invocation& in) {
  const OptionValue nothing = action_value("", [](Text) {});
  const Option::Traits controller{.horovod = true, .exclusive_group = "controller"};
  return {
    {{"--gloo"}, "", nothing, "The built-in controller, which is always used", "", controller},
    {{"--mpi"}, "", notice_value(in.notices, "", "--mpi: hvdrun starts the job itself, without mpirun"),
     "Accepted, with a notice that hvdrun starts the job itself", "", controller},
    {{"--jsrun"}, "", notice_value(in.notices, "", "--jsrun: hvdrun starts the job itself, without jsrun"),
     "Accepted, with a notice that hvdrun starts the job itself", "", controller},
    {{"--mpi-args"}, "", mpi_arguments_value(in),
     "Its `-x` and `-genv` set variables, and the rest is named as ignored", "", {.horovod = true}},
    {{"--binding-args"}, "", notice_value(in.notices, "TEXT", "ignored --binding-args"),
     "Accepted, and named as ignored", "", {.horovod = true}},
    {{"--tcp"}, "", nothing.then([&in] { in.spec.env["NCCL_IB_DISABLE"] = "1"; }),
     "Set `NCCL_IB_DISABLE=1`", "", {.horovod = true}},
    {{"--disable-cache"}, "", nothing, "Accepted; hvdrun keeps no cache", "", {.horovod = true}},
  };
}
// clang-format on

}  // namespace

Options job_options(Invocation& invocation) {
  Options all;
  const auto add = [&](const char* group, Options rows) {
    for (Option& row : rows) all.emplace_back(std::move(row)).group = group;
  };
  add("Job", job_group(invocation));
  add(kElasticGroup, elastic_group(invocation.spec));
  add("Environment", environment_group(invocation));
  add("Reaching hosts", connection_group(invocation.spec));
  add("Output", output_group(invocation));
  add("Information", information_group(invocation));
  add(kSettingsGroup, settings_group(invocation));
  add("For horovodrun's command lines", horovodrun_group(invocation));
  add("For torchrun's command lines", torchrun_options(invocation));
  return all;
}

const Options& default_job_options() {
  static Invocation unset;
  static const Options options = job_options(unset);
  return options;
}

}  // namespace hvd
