#include "cli/completion.h"

#include <filesystem>

#include "agent/gpus.h"
#include "cli/options.h"
#include "cli/subcommands.h"
#include "common/strings.h"
#include "config/job/job_file.h"
#include "config/text/values.h"
#include "launcher/hosts/connector.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

constexpr const char* kWithoutPython = R"(

Available Frameworks:
    [ ] TensorFlow
    [ ] PyTorch
    [ ] MXNet
    [ ] JAX

Available Controllers:
    [ ] MPI
    [X] Gloo

Available Tensor Operations:
    [ ] NCCL
    [ ] DDL
    [ ] CCL
    [ ] MPI
    [X] Gloo

)";

std::string rank_range(const std::vector<int>& ranks) {
  if (ranks.empty()) return "none";
  return ranks.size() == 1 ? cat(ranks[0]) : cat(ranks.front(), '-', ranks.back());
}

std::string subcommand_names() {
  std::string names = "check bench";
  for (const Subcommand& subcommand : all_subcommands()) names += ' ' + subcommand.name;
  return names;
}

// Branches of a `case` on the first word, with what `complete` makes of that subcommand's flags.
std::string subcommand_cases(std::string (*complete)(const std::vector<Subcommand::Flag>&)) {
  std::string cases;
  for (const Subcommand& subcommand : all_subcommands()) {
    cases += cat("    ", subcommand.name, ") ", complete(subcommand.flags), "; return ;;\n");
  }
  return cases;
}

std::string bash_flags(const std::vector<Subcommand::Flag>& flags) {
  std::string names = "--help";
  for (const Subcommand::Flag& flag : flags) names += ' ' + join(flag.names, " ");
  return cat("[[ $word != -* ]] || COMPREPLY=($(compgen -W '", names, R"(' -- "$word")))");
}

// Lines of arguments for _arguments.
std::string zsh_specs(const Subcommand::Flag& flag) {
  std::string help;
  for (const char c : flag.help) help += contains("[]:", {&c, 1}) ? cat('\\', c) : cat(c);
  const std::string action = flag.value == "FILE" || flag.value == "PATH" ? "_files"
                             : flag.value == "DIR"                        ? "_files -/"
                             : flag.names[0] == "-H"                      ? "_hosts"
                                                                          : " ";
  const std::string value = flag.value.empty() ? "" : cat(':', flag.value, ':', action);
  std::string specs;
  for (const std::string& name : flag.names) {
    specs += cat("    ", shell_quote(cat('*', name, '[', help, ']', value)), " \\\n");
  }
  return specs;
}

std::string zsh_flags(const std::vector<Subcommand::Flag>& flags) {
  std::string command = "shift words; ((CURRENT--)); _arguments \\\n";
  for (const Subcommand::Flag& flag : flags) command += zsh_specs(flag);
  return command + "    '*:argument:_files'";
}

// Walks the words before the cursor, to know whether the command has begun.
std::string bash_completion() {
  std::vector<std::string> names;
  std::vector<std::string> with_value;
  for (const Option& option : all_options()) {
    if (option.group.empty()) continue;
    names.insert(names.end(), option.names.begin(), option.names.end());
    if (!option.value.empty()) with_value.push_back(join(option.names, "|"));
  }
  return cat(R"sh(_hvdrun() {
  local word=${COMP_WORDS[COMP_CWORD]} i IFS=$' \t\n'
  COMPREPLY=()
  ((COMP_CWORD == 1)) || case ${COMP_WORDS[1]} in
)sh",
             subcommand_cases(bash_flags), R"sh(  esac
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${COMP_WORDS[i]} in
      )sh",
             join(with_value, "|"), R"sh(|:|=|@)
        [ "${COMP_WORDS[i + 1]}" = = ] || ((++i)) ;;
      --) return ;;
      -* | check | bench | *.yaml | *.yml) ;;
      *) return ;;
    esac
  done
  if ((i > COMP_CWORD)); then
    case ${COMP_WORDS[COMP_CWORD - 1]} in
      -H | --hosts) COMPREPLY=($(compgen -A hostname -- "$word")) ;;
    esac
  elif [[ $word == -* ]]; then
    COMPREPLY=($(compgen -W ')sh",
             join(names, " "), R"sh(' -- "$word"))
  else
    IFS=$'\n'
    COMPREPLY=($(compgen -c -- "$word"; compgen -f -X '!*.y*ml' -- "$word"))
    IFS=$' \n'
    ((COMP_CWORD > 1)) || COMPREPLY+=($(compgen -W ')sh",
             subcommand_names(), R"sh(' -- "$word"))
  fi
}
complete -o default -F _hvdrun hvdrun horovodrun
)sh");
}

std::string zsh_completion() {
  std::string specs;
  for (const Option& option : all_options()) {
    if (!option.group.empty()) specs += zsh_specs({option.names, option.value, option.help});
  }
  return cat(
      R"sh(#compdef hvdrun horovodrun
_hvdrun() {
  ((CURRENT == 2)) || case $words[2] in
)sh",
      subcommand_cases(zsh_flags), R"sh(  esac
  if [[ $words[2] == check ]] && ((CURRENT > 2)); then shift words; ((CURRENT--)); fi
  _arguments -S \
)sh",
      specs,
      R"sh(    '(-)1:command or job file:{_command_names -e; _files -g "*.y(a|)ml"; compadd )sh",
      subcommand_names(), R"sh(}' \
    '*::argument:_files'
}
if [[ $funcstack[1] == _hvdrun ]]; then _hvdrun "$@"; else compdef _hvdrun hvdrun horovodrun; fi
)sh");
}

}  // namespace

std::string dry_run_text(const JobSpec& spec) {
  if (spec.elastic.wanted()) {
    return cat("# An elastic job, which starts once it has ", counted(spec.np.value(), "slot"),
               ".\n", format_job_file(spec));
  }
  std::vector<int> gpus(spec.hosts.size());
  std::vector<std::string> unasked;
  for (size_t i = 0; i < spec.hosts.size(); ++i) {
    const Host& host = spec.hosts[i];
    if (host.slots) continue;
    if (!is_own_name(host)) {
      unasked.push_back(host.name);
      continue;
    }
    Environment environment = job_variables(spec, host);
    environment.merge(current_environment());
    gpus[i] = find_gpus(environment).count;
  }
  const Placement placement = place(spec, gpus);
  std::vector<std::vector<std::string>> rows{{"#", "HOST", "RANKS"}};
  for (size_t i = 0; i < spec.hosts.size(); ++i) {
    rows.push_back({"#", spec.hosts[i].name, rank_range(placement.ranks_on[i])});
  }
  std::string text = cat("# ", counted(placement.size(), "rank"), ":\n", format_table(rows));
  if (!placement.warning.empty()) text += cat("# ", placement.warning, '\n');
  if (!unasked.empty()) {
    text += cat("# This assumes no GPUs on ", some_of(unasked), "; hvdrun check counts them.\n");
  }
  return text + format_job_file(spec);
}

// Only Python can tell which frameworks import, and which NCCL they bring.
std::string check_build_text() {
  const Environment environment = current_environment();
  const std::string beside = std::filesystem::path(own_executable()).replace_filename("python3");
  std::string why = "there is no python3";
  for (const std::string& python : {beside, std::string("python3")}) {
    if (!find_program(python, environment)) continue;
    // From "/", so that no folder called horovod here passes for the package.
    const Captured answer = run_captured({.arguments = {python, "-m", "horovod._check_build"},
                                          .environment = environment,
                                          .directory = "/"},
                                         std::chrono::seconds(600));
    if (answer.status.number() == 0) return answer.output;
    why = last_lines(answer.errors);
  }
  const Gpus gpus = find_gpus(environment);
  return cat("Horovod v", kApiLevel, ':', kWithoutPython, "CUDA driver: ", gpus.driver, " (",
             counted(gpus.count, "GPU"), ")\nFrameworks and NCCL were not checked: ", why, '\n');
}

std::string completion_script(const std::string& shell) {
  if (shell == "bash") return bash_completion();
  if (shell == "zsh") return zsh_completion();
  reject("--completion: expected bash or zsh, not ", in_quotes(shell));
}

}  // namespace hvd
