#include "launcher/information.h"

#include <filesystem>

#include "agent/gpus.h"
#include "common/strings.h"
#include "config/job_file.h"
#include "config/values.h"
#include "launcher/connector.h"
#include "launcher/options.h"
#include "launcher/placement.h"
#include "launcher/worker_environment.h"

namespace hvd {
namespace {

constexpr const char* kWithoutPython = R"(

Available Frameworks:
    [ ] TensorFlow
    [ ] PyTorch
    [ ] MXNet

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
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${COMP_WORDS[i]} in
      )sh",
             join(with_value, "|"), R"sh(|:|=|@)
        [ "${COMP_WORDS[i + 1]}" = = ] || ((++i)) ;;
      --) return ;;
      -* | check | *.yaml | *.yml) ;;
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
    if ((COMP_CWORD == 1)) && [[ check == "$word"* ]]; then COMPREPLY+=(check); fi
  fi
}
complete -o default -F _hvdrun hvdrun horovodrun
)sh");
}

std::string zsh_completion() {
  std::string specs;
  for (const Option& option : all_options()) {
    std::string help;
    for (const char c : option.help) help += contains("[]:", {&c, 1}) ? cat('\\', c) : cat(c);
    const std::string action = option.value == "FILE" || option.value == "PATH" ? "_files"
                               : option.value == "DIR"                          ? "_files -/"
                               : option.names[0] == "-H"                        ? "_hosts"
                                                                                : " ";
    const std::string value = option.value.empty() ? "" : cat(':', option.value, ':', action);
    for (const std::string& name : option.names) {
      if (option.group.empty()) continue;
      specs += cat("    ", shell_quote(cat('*', name, '[', help, ']', value)), " \\\n");
    }
  }
  return cat(
      R"sh(#compdef hvdrun horovodrun
_hvdrun() {
  if [[ $words[2] == check ]] && ((CURRENT > 2)); then shift words; ((CURRENT--)); fi
  _arguments -S \
)sh",
      specs,
      R"sh(    '(-)1:command or job file:{_command_names -e; _files -g "*.y(a|)ml"; compadd check}' \
    '*::argument:_files'
}
if [[ $funcstack[1] == _hvdrun ]]; then _hvdrun "$@"; else compdef _hvdrun hvdrun horovodrun; fi
)sh");
}

}  // namespace

std::string dry_run_text(const JobSpec& spec) {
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
