#include "launcher/job/resolve.h"

#include <algorithm>

#include "common/strings.h"
#include "config/hosts/allocation.h"
#include "config/text/values.h"
#include "launcher/hosts/connector.h"
#include "launcher/hosts/sync/manifest.h"
#include "launcher/job/resolve_torchrun.h"
#include "launcher/output/log.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/worker_environment.h"

namespace hvd {
namespace {

void find_hosts(JobSpec& spec, const Environment& environment) {
  const auto allocation = find_allocation(environment, spec.np);
  if (!allocation) {
    spec.hosts = {{.name = "localhost"}};
    // More ranks than this are refused later, in words that name the limit.
    if (spec.np) spec.hosts[0].slots = std::min(*spec.np, kMaxRanksPerHost);
    return;
  }
  log_progress("taking the hosts from " + allocation->source);
  spec.hosts = allocation->hosts;
  // Schedulers often count processors, where a rank wants a GPU.
  for (Host& host : spec.hosts) host.slots = spec.slots_per_host ? spec.slots_per_host : host.slots;
}

void choose_route(JobSpec& spec, const Environment& environment) {
  choose_connector(spec, environment);
  if (spec.queue && !connector_type(spec.connect.via).reserves_slots) {
    reject("--queue waits for the slots of standing agents, and this job uses none; add --via ",
           "agent, or wait for another job with --after");
  }
  JobSpec::Connect& connect = spec.connect;
  for (const char* name : {"OMPI_MCA_plm_rsh_args", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
                           "I_MPI_HYDRA_BOOTSTRAP_EXEC_ARGS", "HYDRA_LAUNCH_EXTRA_ARGS"}) {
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
}

// Each rank gets its own values of torchrun's variables, which would silently replace the user's.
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
  if (!spec.inject && value_of(spec.settings, "replace_gloo") == "true") {
    reject(
        "--replace-gloo needs what --no-inject leaves out; drop one of them, or have the script ",
        "ask for the back end \"hvd\"");
  }
  resolve_torchrun(spec, environment);
  if (spec.burn_in.enabled && spec.is_per_node && spec.nodes.count.max > 1) {
    reject("--burn-in needs one hvdrun for all hosts, because a node runs only its own command; ",
           "run hvdrun check --burn-in -H HOSTS first, or list the hosts in place of --nnodes");
  }
  if ((spec.queue || spec.sync) && spec.is_per_node && spec.nodes.count.max > 1) {
    reject(spec.queue ? "--queue" : "--sync", " needs one hvdrun for all hosts, and this job has ",
           "one on each node; list the hosts in place of --nnodes");
  }
  if (spec.sync) check_sync_source(spec.workdir, environment);
  if (spec.elastic.wanted()) resolve_elastic(spec);
  if (spec.elastic.drop_stragglers && !spec.elastic.wanted()) {
    reject("--drop-stragglers needs a job that can go on with other hosts; add --min-np");
  }
  if (spec.sets_torch_env()) check_torch_variables(spec);
  if (!spec.elastic.discovery_script.empty()) {
    // Each host gets its route when it is found. This only refuses a route that no host could use.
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
