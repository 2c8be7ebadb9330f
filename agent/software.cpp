#include "agent/software.h"

#include "agent/problems.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

// Both scripts get the environment as $1, and what they print is only for error messages.
constexpr std::string_view kVenvScript = R"sh(
[ -f "$1/bin/activate" ] || { echo "there is no $1/bin/activate"; exit 1; }
set -- "$1/bin/activate"
. "$1"
)sh";

// A login through ssh has usually not run conda's hook, so conda itself has to be looked for. An
// environment that was copied to a host without it still has its own activation scripts.
constexpr std::string_view kCondaScript = R"sh(
hvdrun_activation() {
  said="neither conda nor micromamba was found"
  for tool in "$CONDA_EXE" conda "$MAMBA_EXE" micromamba "$HOME/.local/bin/micromamba" \
      "$HOME/miniforge3/bin/conda" "$HOME/miniconda3/bin/conda" "$HOME/anaconda3/bin/conda" \
      "$HOME/mambaforge/bin/conda" /opt/conda/bin/conda; do
    command -v "$tool" >/dev/null || continue
    case ${tool##*/} in
      *mamba) "$tool" shell activate --shell bash "$1" && return ;;
      *) "$tool" shell.posix activate "$1" && return ;;
    esac
    said=
  done
  [ -d "$1/conda-meta" ] || { echo "$said" >&2; return 1; }
  if grep -qs env_vars "$1/conda-meta/state" || [ -d "$1/etc/conda/env_vars.d" ]; then
    echo "it has variables that only conda can set, and $said" >&2
    return 1
  fi
  echo 'export CONDA_PREFIX="$hvdrun_env" CONDA_DEFAULT_ENV="$hvdrun_env" CONDA_SHLVL=1
    export PATH="$CONDA_PREFIX/bin:$PATH"
    for hvdrun_env in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
      [ ! -f "$hvdrun_env" ] || . "$hvdrun_env"
    done'
}
hvdrun_env=$1
hvdrun_script=$(hvdrun_activation "$1") || exit
set --
eval "$hvdrun_script"
)sh";

}  // namespace

bool activate_software(const pb::Prepare& request, ProcessSpec& process, pb::Prepared& report) {
  const bool is_conda = !request.conda().empty();
  const std::string& name = is_conda ? request.conda() : request.venv();
  if (name.empty()) return true;
  const std::string script =
      cat("exec 3>&1 >&2\n", is_conda ? kCondaScript : kVenvScript, "exec /usr/bin/env -0 >&3\n");
  // Packages' activation scripts take bash for granted.
  const std::string shell = find_program("bash", current_environment()).value_or("/bin/sh");
  const Captured result = run_captured({.arguments = {shell, "-c", script, "activate", name},
                                        .environment = process.environment,
                                        .directory = process.directory},
                                       std::chrono::seconds(240));
  if (result.status.number() == 0 && !result.output.empty()) {
    process.environment = parse_environment(split(result.output, '\0'));
    return true;
  }
  add_problem(report, Severity::cannot_start,
              cat("cannot activate ", in_quotes(name), ": ", last_lines(result.errors)),
              is_conda ? "create it there, give its path, or set CONDA_EXE" : "create it there");
  return false;
}

}  // namespace hvd
