#include "cli/completion.h"

#include "cli/help.h"
#include "common/strings.h"
#include "config/job/job_options.h"

namespace hvd {
namespace {

using Subcommands = std::vector<Subcommand>;

// This shell text gives ids alone, because completion would expand a name, which is the user's
// text.
constexpr const char* kJobIds = R"($(hvdrun jobs 2>/dev/null | grep -Eo '^[0-9a-f]{8}'))";

bool takes_job(const Subcommand& subcommand) {
  return contains(subcommand.operand, "JOB");
}

std::string subcommand_names(const Subcommands& subcommands) {
  std::string names = "check bench";
  for (const Subcommand& subcommand : subcommands) names += ' ' + subcommand.name;
  return names;
}

// Returns the branches of a `case` on the first word. `complete` writes the command of each.
std::string subcommand_cases(const Subcommands& subcommands,
                             std::string (*complete)(const Subcommand&)) {
  std::string cases;
  for (const Subcommand& each : subcommands) {
    cases += cat("    ", each.name, ") ", complete(each), "; return ;;\n");
  }
  return cases;
}

std::vector<std::string> visible_flags(const Options& options, bool only_with_value = false) {
  std::vector<std::string> flags;
  for (const Option& option : options) {
    if (option.traits.hidden || (only_with_value && option.value.placeholder.empty())) continue;
    for (const std::string& flag : option.all_flags()) flags.push_back(flag);
  }
  return flags;
}

std::string bash_subcommand(const Subcommand& subcommand) {
  return cat("local offers='", join(visible_flags(subcommand.options_with_help()), " "),
             "'; [[ $word == -* ]] || offers=", takes_job(subcommand) ? kJobIds : "",
             R"(; COMPREPLY=($(compgen -W "$offers" -- "$word")))");
}

// Returns a line of arguments to zsh's _arguments for each flag.
std::string zsh_specs(const Options& options) {
  std::string specs;
  for (const Option& option : options) {
    if (option.traits.hidden) continue;
    std::string help;
    for (const char c : plain_help(option))
      help += contains("[]:", {&c, 1}) ? cat('\\', c) : cat(c);
    const std::string& name = option.value.placeholder;
    const std::vector<std::string> flags = option.all_flags();
    for (const std::string& flag : flags) {
      const char* action = name == "FILE" || name == "PATH" ? "_files"
                           : name == "DIR"                  ? "_files -/"
                           : flags[0] == "-H"               ? "_hosts"
                                                            : " ";
      const std::string value = name.empty() ? "" : cat(':', split(name, '[')[0], ':', action);
      specs += cat("    ", shell_quote(cat('*', flag, '[', help, ']', value)), " \\\n");
    }
  }
  return specs;
}

std::string zsh_subcommand(const Subcommand& subcommand) {
  const std::string operand =
      takes_job(subcommand) ? cat("*:job:{compadd ", kJobIds, '}') : "*:argument:_files";
  return cat("shift words; ((CURRENT--)); _arguments \\\n",
             zsh_specs(subcommand.options_with_help()), "    ", shell_quote(operand));
}

// The script walks the words before the cursor, to know whether the command has begun.
std::string bash_completion(const Options& options, const Subcommands& subcommands) {
  return cat(R"sh(_hvdrun() {
  local word=${COMP_WORDS[COMP_CWORD]} i IFS=$' \t\n'
  COMPREPLY=()
  ((COMP_CWORD == 1)) || case ${COMP_WORDS[1]} in
)sh",
             subcommand_cases(subcommands, bash_subcommand), R"sh(  esac
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${COMP_WORDS[i]} in
      )sh",
             join(visible_flags(options, true), "|"), R"sh(|:|=|@)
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
             join(visible_flags(options), " "), R"sh(' -- "$word"))
  else
    IFS=$'\n'
    COMPREPLY=($(compgen -c -- "$word"; compgen -f -X '!*.y*ml' -- "$word"))
    IFS=$' \n'
    ((COMP_CWORD > 1)) || COMPREPLY+=($(compgen -W ')sh",
             subcommand_names(subcommands), R"sh(' -- "$word"))
  fi
}
complete -o default -F _hvdrun hvdrun horovodrun
)sh");
}

std::string zsh_completion(const Options& options, const Subcommands& subcommands) {
  return cat(
      R"sh(#compdef hvdrun horovodrun
_hvdrun() {
  ((CURRENT == 2)) || case $words[2] in
)sh",
      subcommand_cases(subcommands, zsh_subcommand), R"sh(  esac
  if [[ $words[2] == check ]] && ((CURRENT > 2)); then shift words; ((CURRENT--)); fi
  _arguments -S \
)sh",
      zsh_specs(options),
      R"sh(    '(-)1:command or job file:{_command_names -e; _files -g "*.y(a|)ml"; compadd )sh",
      subcommand_names(subcommands), R"sh(}' \
    '*::argument:_files'
}
if [[ $funcstack[1] == _hvdrun ]]; then _hvdrun "$@"; else compdef _hvdrun hvdrun horovodrun; fi
)sh");
}

}  // namespace

std::string completion_script(const std::string& shell, const Subcommands& subcommands) {
  if (shell == "bash") return bash_completion(default_job_options(), subcommands);
  if (shell == "zsh") return zsh_completion(default_job_options(), subcommands);
  reject("--completion: expected bash or zsh, not ", in_quotes(shell));
}

}  // namespace hvd
