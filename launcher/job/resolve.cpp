#include "launcher/job/resolve.h"

#include <algorithm>
#include <set>

#include "common/strings.h"
#include "config/hosts/allocation.h"
#include "config/text/text_file.h"
#include "config/text/values.h"
#include "launcher/hosts/connector.h"
#include "launcher/output/log.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

void find_hosts(JobSpec& spec, const Environment& environment) {
  const auto allocation = find_allocation(environment, spec.np);
  if (!allocation) {
    spec.hosts = {{.name = "localhost"}};
    // More than this are refused later, in words that name the limit.
    if (spec.np) spec.hosts[0].slots = std::min(*spec.np, kMaxRanksPerHost);
    return;
  }
  log_progress("taking the hosts from " + allocation->source);
  spec.hosts = allocation->hosts;
  // Schedulers often count processors, where a rank wants a GPU.
  for (Host& host : spec.hosts) host.slots = spec.slots_per_host ? spec.slots_per_host : host.slots;
}

bool is_for_srun(const JobSpec& spec, const Environment& environment) {
  const auto slurm = find_slurm_allocation(environment);
  // Slurm's signals reach only steps, and it kills the rest of a batch script along with its shell.
  if (slurm && is_batch_node_alone(spec)) return find_program("srun", environment).has_value();
  if (!slurm || std::ranges::all_of(spec.hosts, is_own_name)) return false;
  std::set<std::string> nodes;
  for (const Host& node : slurm->hosts) nodes.insert(node.name);
  return std::ranges::all_of(spec.hosts, [&](const Host& host) {
    return nodes.contains(host.name) && host.user.empty() && host.port == 0;
  });
}

// The script of Kubeflow's older MPI operator runs kubectl without -i, and an agent needs its
// standard input. It leaves the pod's name unquoted, so the option can ride along with that.
std::vector<std::string> kubexec_command(const std::string& script) {
  const bool takes_option = contains(read_text_file(script), "kubectl exec ${POD_NAME}");
  return {script, takes_option ? "-i {host}" : "{host}"};
}

void choose_route(JobSpec& spec, const Environment& environment) {
  JobSpec::Connect& connect = spec.connect;
  if (connect.via == Via::unset && !connect.credentials.empty()) connect.via = Via::agent;
  const std::string rsh = value_of(environment, "OMPI_MCA_plm_rsh_agent");
  if (connect.via == Via::unset && rsh.ends_with("/kubexec.sh")) {
    connect.via = Via::command;
    connect.command = kubexec_command(rsh);
  }
  if (connect.via == Via::unset && is_for_srun(spec, environment)) {
    const bool has_srun = find_program("srun", environment).has_value();
    if (has_srun) connect.via = Via::srun;
    if (!has_srun) log_notice("srun is not on PATH, so the hosts are reached through ssh");
  }
  if (connect.via == Via::unset) connect.via = Via::ssh;
  if (connect.via == Via::command && connect.command.empty()) {
    reject("there is no command to reach the hosts with; give --remote-command or connect.command");
  }
  for (const Host& host : spec.hosts) {
    if (connect.via != Via::agent || host.user.empty()) continue;
    reject("a standing agent runs jobs as its own user, so write ", host.name, " without ",
           host.user, '@');
  }
  if (connect.via == Via::srun && !find_slurm_allocation(environment)) {
    reject("srun can start the agents only inside a Slurm allocation; use sbatch or salloc");
  }
  for (const char* name :
       {"OMPI_MCA_plm_rsh_args", "I_MPI_HYDRA_BOOTSTRAP_EXEC_ARGS", "HYDRA_LAUNCH_EXTRA_ARGS"}) {
    if (!connect.ssh_arguments.empty()) break;
    connect.ssh_arguments =
        prefix_errors(name, [&] { return shell_split(value_of(environment, name)); });
  }
}

void resolve_elastic(JobSpec& spec) {
  JobSpec::Elastic& elastic = spec.elastic;
  spec.np = std::max(spec.np.value_or(1), elastic.min_np.value_or(1));
  if (!elastic.min_np) elastic.min_np = spec.np;
  if (elastic.max_np && elastic.max_np < spec.np) {
    reject("--max-np ", *elastic.max_np, " is less than the ", counted(*spec.np, "slot"),
           " that the job needs to start; raise it, or lower -np and --min-np");
  }
  if (spec.sets_torch_env()) {
    reject("--torch-env describes ranks that never change, so an elastic job cannot use it");
  }
}

// Each rank gets its own value of these, which would silently replace the user's.
void check_torch_variables(const JobSpec& spec) {
  for (const auto& [name, value] : torch_variables({}, {}, 0, 0)) {
    if (!spec.env.contains(name)) continue;
    reject("the job sets ", name, ", which hvdrun gives each rank as torchrun does; use another ",
           "name, or add --no-torch-env");
  }
}

}  // namespace

void resolve_job(JobSpec& spec, const Environment& environment) {
  if (spec.workdir.empty()) spec.workdir = resolve_path(".");
  if (spec.software.conda.starts_with('-')) {
    reject("conda would take the environment's name ", in_quotes(spec.software.conda),
           " for an option; give its path instead");
  }
  if (spec.elastic.wanted()) resolve_elastic(spec);
  if (spec.sets_torch_env()) check_torch_variables(spec);
  if (!spec.elastic.discovery_script.empty()) {
    // Each host gets its route when it is found. This only refuses what none could use.
    JobSpec trial = spec;
    return choose_route(trial, environment);
  }
  if (spec.hosts.empty()) find_hosts(spec, environment);
  apply_slot_counts(spec);
  choose_route(spec, environment);
}

JobSpec resolve_added_host(JobSpec spec, Host host, const Environment& environment) {
  if (host.slots) host.slots = std::min(*host.slots, spec.elastic.max_np.value_or(kMaxRanks));
  spec.hosts = {std::move(host)};
  spec.np.reset();
  choose_route(spec, environment);
  return spec;
}

}  // namespace hvd
