#include "cli/outer_launcher.h"

#include <algorithm>

#include "common/rank_lock.h"
#include "common/strings.h"
#include "config/text/values.h"

namespace hvd {
namespace {

struct OuterLauncher {
  const char* size;  // The variable that holds the number of copies.
  const char* rank;
  // Only a launcher sets this variable. Batch scripts also set sizes, for programs that run once.
  const char* marker;
  const char* fix;
  const char* replacement;  // This goes before the command, in place of hvdrun.
};

constexpr const char* kMpirunFix = "Leave out hvdrun, or give it the hosts and leave out mpirun:";
constexpr OuterLauncher kOuterLaunchers[] = {
    {"HOROVOD_SIZE", "HOROVOD_RANK", "HVDRUN_AGENT", "Leave out the inner hvdrun:", "hvdrun "},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_PROCID",
     "Leave out srun, because hvdrun starts the ranks on all nodes itself (or give each copy "
     "--nnodes and --rdzv-endpoint, as for torchrun):",
     "hvdrun "},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", kMpirunFix,
     "hvdrun -H HOSTS "},
    {"PMI_SIZE", "PMI_RANK", "PMI_RANK", kMpirunFix, "hvdrun -H HOSTS "},
    {"PET_NNODES", "PET_NODE_RANK", "PET_NNODES",
     "Give no -np or hosts, and the copies of hvdrun form one job by these variables:", "hvdrun "},
    {"WORLD_SIZE", "RANK", "RANK",
     "Run hvdrun only where RANK is 0, with all hosts in -H. Or leave it out, because hvd.init() "
     "joins by RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT:",
     ""},
};

// PET_NNODES may be MIN:MAX.
bool counts_several(const std::string& text) {
  return parse_integer(trim(split(text, ':').back())).value_or(0) > 1;
}

}  // namespace

void check_outer_launcher(const Invocation& invocation, const Environment& environment) {
  const JobSpec& spec = invocation.spec;
  // torchrun's options say how the copies belong together, or that they do not.
  if (spec.nodes.count.max > 0 || spec.nodes.standalone) return;
  std::vector<OuterLauncher> found;
  for (const OuterLauncher& outer : kOuterLaunchers) {
    if (!environment.contains(outer.marker)) continue;
    if (counts_several(value_of(environment, outer.size))) found.push_back(outer);
  }
  if (found.empty() || is_rank_taken()) return;

  // The first copy may start the job for all: on hosts that it is given, or from the shell of
  // `srun --pty`, which only the first task has. Any other copy is still refused.
  const auto is_first = [&](const OuterLauncher& outer) {
    return value_of(environment, outer.rank) == "0";
  };
  const bool starts_all = spec.hosts.size() > 1 || !spec.elastic.discovery_script.empty() ||
                          environment.contains("SLURM_PTY_PORT");
  if (starts_all && std::ranges::all_of(found, is_first)) return;

  const OuterLauncher& outer = found.front();
  const std::string command = spec.command.empty() ? "COMMAND" : shell_join(spec.command);
  const std::string fix = invocation.call_directory.empty()
                              ? cat(outer.fix, " `", outer.replacement, command, '`')
                              : "Call the function itself, and not through horovod.run";
  std::string prefix = "env";
  for (const OuterLauncher& each : found) prefix += cat(' ', each.size, "=1");
  reject(outer.size, '=', value_of(environment, outer.size),
         " says that this launcher is one of several, and each would run a job of its own. ", fix,
         ". If you do want separate jobs, put `", prefix, "` before each");
}

}  // namespace hvd
