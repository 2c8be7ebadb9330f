#include "launcher/policy/worker_environment.h"

#include <fnmatch.h>

#include <algorithm>

#include "common/text.h"
#include "config/job/settings.h"

namespace hvd {
namespace {

// clang-format off
constexpr const char* kNotPortable[] = {
    // The shell and the login.
    "_", "BASH_FUNC_*", "OLDPWD", "PWD", "SHLVL", "SHELL", "USER", "LOGNAME", "MAIL", "SUDO_*",
    "SSH_*", "DISPLAY", "XAUTHORITY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR", "XDG_SESSION_*", "KRB5CCNAME", "GPG_AGENT_INFO", "TMUX", "TMUX_PANE", "STY",
    // The host and its devices.
    "HOST", "HOSTNAME", "*CUDA_VISIBLE_DEVICES*", "NVIDIA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "NVIDIA_DRIVER_CAPABILITIES",
    // Our own place in whatever started us.
    "SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS",
    "SLURM_TASK_PID", "SLURM_TOPOLOGY_*", "SLURM_*_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP*",
    "SLURM_C*U_BIND*", "PMI_*", "PMIX_*", "OMPI_COMM_WORLD_*",
    "JOB_COMPLETION_INDEX", "K_MPI_JOB_ROLE", "V[CK]_TASK_INDEX",
    "HVDRUN_AGENT", "HVDRUN_WORKER", "HVDRUN_CALL_*", "_HOROVOD_SECRET_KEY*"};

// docs/guides/agents.md repeats these two lists.
constexpr const char* kForStandingAgents[] = {
    // Where programs and files are.
    "PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "TMPDIR", "VIRTUAL_ENV", "CUDA_HOME",
    "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "CONDA_EXE", "CONDA_ENVS_PATH", "MAMBA_EXE",
    "MAMBA_ROOT_PREFIX",
    // How text and time are shown.
    "LANG", "LC_*", "TZ", "TERM",
    // The settings of the runtime, and of the libraries that it works beside.
    "HOROVOD_*", "HVDRUN_CHECK_CUDA", "HVDRUN_ENCRYPT", "HVDRUN_LAUNCH_AHEAD", "HVDRUN_NCCL_LIBRARY",
    "HVDRUN_REPLACE_GLOO", "HVDRUN_TENSORFLOW_BLOCKING", "NCCL_*", "TORCH_NCCL_*", "GLOO_*", "OMP_*",
    "*_NUM_THREADS", "KERAS_BACKEND"};
// A name that one of those prefixes lets through may still be a user's own.
constexpr const char* kSecrets[] = {"*TOKEN*", "*SECRET*", "*PASSW*", "*CREDENTIAL*", "*_KEY*"};
// clang-format on

bool matches(const std::string& name, std::span<const char* const> patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; });
}

}  // namespace

void erase_matching(Environment& variables, std::span<const char* const> patterns) {
  std::erase_if(variables, [&](const auto& variable) { return matches(variable.first, patterns); });
}

Environment portable_variables(Environment own) {
  erase_matching(own, kNotPortable);
  return own;
}

Environment forwarded_variables(Environment own, Via via) {
  if (via == Via::node) return {};
  if (via == Via::agent) {
    std::erase_if(own, [](const auto& variable) {
      return !matches(variable.first, kForStandingAgents) || matches(variable.first, kSecrets);
    });
  }
  return portable_variables(std::move(own));
}

Environment job_variables(const JobSpec& spec, const Host& host) {
  // Of two values for a name, merge keeps the earlier.
  Environment variables = settings_environment(spec.settings);
  if (!host.gpus.empty()) variables["CUDA_VISIBLE_DEVICES"] = join(host.gpus, ",");
  if (spec.resizes_in_place()) variables["HOROVOD_ELASTIC"] = "1";
  // Communicators, as those of the back end for torch.distributed, get no Assignment from an agent.
  const auto& [interfaces, ports] = spec.network;
  if (!interfaces.empty()) variables["HVDRUN_NETWORK_INTERFACES"] = join(interfaces, ",");
  if (ports.first != 0) variables["HVDRUN_PORT_RANGE"] = cat(ports.first, '-', ports.last);
  variables.merge(Environment(spec.env));
  if (spec.sets_torch_env()) {
    variables.merge(Environment{{"ROLE_NAME", spec.torchrun.role},
                                {"TORCHELASTIC_MAX_RESTARTS", cat(spec.restarts)},
                                // Rank 0 serves PyTorch's store, on a port of each attempt's own.
                                {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
    if (!spec.nodes.id.empty()) variables.emplace("TORCHELASTIC_RUN_ID", spec.nodes.id);
  }
  variables.merge(Environment{{"PYTHONUNBUFFERED", "1"},
                              {"HOROVOD_CONTROLLER", "gloo"},
                              {"HOROVOD_CPU_OPERATIONS", "gloo"}});
  return variables;
}

Environment rank_variables(const Placement& placement, int rank, bool torch_env) {
  const RankSlot& slot = placement.slots[rank];
  Environment variables{{"HOROVOD_HOSTNAME", placement.host_names[slot.host]},
                        {"HOROVOD_RANK", cat(rank)},
                        {"HOROVOD_SIZE", cat(placement.size())},
                        {"HOROVOD_LOCAL_RANK", cat(slot.local_rank)},
                        {"HOROVOD_LOCAL_SIZE", cat(slot.local_size)},
                        {"HOROVOD_CROSS_RANK", cat(slot.cross_rank)},
                        {"HOROVOD_CROSS_SIZE", cat(slot.cross_size)}};
  const RankSlot& first = placement.slots[placement.ranks_on[slot.host].front()];
  if (torch_env) variables.merge(torch_variables(slot, first, rank, placement.size()));
  return variables;
}

RoleRanks role_ranks(const std::vector<Host>& nodes, int node) {
  RoleRanks ranks;
  for (int other = 0; other < std::ssize(nodes); ++other) {
    if (other == node) ranks.first = ranks.size;
    if (nodes[other].role == nodes[node].role) ranks.size += nodes[other].slots.value_or(0);
  }
  return ranks;
}

Environment torch_variables(const RankSlot& slot, const RankSlot& first_on_host, int rank,
                            int size) {
  return {{"RANK", cat(rank)},
          {"WORLD_SIZE", cat(size)},
          {"LOCAL_RANK", cat(slot.local_rank)},
          {"LOCAL_WORLD_SIZE", cat(slot.local_size)},
          {"GROUP_RANK", cat(first_on_host.cross_rank)},
          {"GROUP_WORLD_SIZE", cat(first_on_host.cross_size)},
          {"NODE_RANK", cat(first_on_host.cross_rank)},
          {"ROLE_RANK", cat(rank)},
          {"ROLE_WORLD_SIZE", cat(size)}};
}

}  // namespace hvd
