#include "runtime/bootstrap/bootstrap.h"

#include <unistd.h>

#include "common/error.h"
#include "common/local_socket.h"
#include "common/rank_lock.h"
#include "proto/python_state.h"
#include "runtime/base/settings.h"

namespace hvd {
namespace {

bool is_set(const char* variable) {
  return !environment_text(variable).empty();
}

// Kubeflow's PET_NNODES may be MIN:MAX.
bool counts_several(const char* variable) {
  const std::string text = environment_text(variable);
  return std::strtol(text.substr(text.rfind(':') + 1).c_str(), nullptr, 10) > 1;
}

// hvdrun sets torchrun's variables too, but with an error file of its own.
bool is_under_torchrun() {
  const std::string own_file = environment_text(python_state::kErrorVariable);
  return is_set("TORCHELASTIC_RUN_ID") &&
         (own_file.empty() || own_file != environment_text(python_state::kTorchErrorVariable));
}

// The agent removes these from what a worker inherits, so whoever set one was started by the
// worker.
bool has_inner_launcher() {
  return is_under_torchrun() || is_set("PMI_SIZE") || is_set("OMPI_COMM_WORLD_SIZE") ||
         is_set("SLURM_STEP_NUM_TASKS");
}

// An inner launcher of one rank is only a wrapper, and must not split hvdrun's job.
bool has_inner_job() {
  // Ray's actors get hvdrun's variables last, on top of those that their node has.
  if (is_set("HVDRUN_INNERMOST")) return false;
  if (counts_several("PMI_SIZE") || counts_several("OMPI_COMM_WORLD_SIZE") ||
      counts_several("SLURM_STEP_NUM_TASKS")) {
    return true;
  }
  if (!counts_several("WORLD_SIZE") || !is_set("RANK")) return false;
  if (is_under_torchrun()) return true;
  // hvdrun and many scripts repeat the worker's place in PyTorch's variables.
  const bool is_workers_place = environment_text("RANK") == environment_text("HOROVOD_RANK") &&
                                environment_text("WORLD_SIZE") == environment_text("HOROVOD_SIZE");
  return !is_workers_place && (is_set("MASTER_PORT") || !counts_several("HOROVOD_SIZE"));
}

// Returns null if the source names no rank. Throws if another process has the rank.
std::shared_ptr<Descriptor> lock_rank(RankSource source, const char* rank_variable) {
  const std::string name = rank_lock_name(source);
  if (name.empty()) return nullptr;
  // Another thread may not have let go of the last generation's runtime yet.
  static std::weak_ptr<Descriptor> latest;
  const std::optional<pid_t> holder = rank_lock_holder(name);
  if (holder == ::getpid()) return latest.lock();
  if (Fd socket = holder ? Fd() : listen_locally(name)) {
    auto lock = std::make_shared<Descriptor>(std::move(socket), "lock this process's rank");
    latest = lock;
    return lock;
  }
  // A name that another user has bound must not keep a job from starting.
  const std::optional<pid_t> winner = holder ? holder : rank_lock_holder(name);
  if (!winner) return nullptr;
  fail(ErrorKind::invalid_argument, "rank ", environment_text(rank_variable),
       " is taken by process ", *winner,
       ", which has the same variables, so this one cannot join too. Do not call init() in a "
       "rank's child, or give the child a job of its own: hvdrun -np 1 -H localhost COMMAND");
}

// Python's ways are PyTorch's store and MPI. Other callers may have ranks of their own making.
std::shared_ptr<Descriptor> lock_callers_rank(const BootstrapAllgather& callers) {
  const auto is_rank = [&](const char* name) {
    return environment_text(name) == cat(callers.rank);
  };
  if (callers.size == 1) return nullptr;
  if (is_rank("RANK") && environment_text("WORLD_SIZE") == cat(callers.size)) {
    return lock_rank(RankSource::torch, "RANK");
  }
  if (is_rank("PMIX_RANK")) return lock_rank(RankSource::pmix, "PMIX_RANK");
  return is_rank("PMI_RANK") ? lock_rank(RankSource::pmi, "PMI_RANK") : nullptr;
}

BootstrapAllgather job_of_one() {
  return {"no launcher", 0, 1,
          [](const std::string& mine, const CancelCheck&) { return std::vector{mine}; }};
}

// Training as N separate jobs of one would look like success.
void refuse_if_several(const char* variable, const char* fix = "Start the job with hvdrun") {
  if (!counts_several(variable)) return;
  fail(ErrorKind::invalid_argument, variable, "=", environment_text(variable),
       " says that this process is one of several ranks, but it has no way to find the others. ",
       fix, ", or unset the variable to run alone");
}

// The innermost launcher wins, because mpirun inside a Slurm job inherits Slurm's variables.
BootstrapAllgather find_allgather(std::shared_ptr<Descriptor>& lock) {
  if (is_set("PMI_FD") && counts_several("PMI_SIZE")) {
    lock = lock_rank(RankSource::pmi, "PMI_RANK");
    return pmi1_allgather();
  }
  const bool mpirun_of_one =
      environment_text("PMI_SIZE") == "1" || environment_text("OMPI_COMM_WORLD_SIZE") == "1";
  if (is_set("PMIX_NAMESPACE") && !mpirun_of_one) {
    const bool srun_of_one =
        environment_text("SLURM_STEP_NUM_TASKS") == "1" && !is_set("OMPI_COMM_WORLD_SIZE");
    if (!srun_of_one) lock = lock_rank(RankSource::pmix, "PMIX_RANK");
    // The only rank of a PMIx job may have started several by other means.
    if (BootstrapAllgather allgather = pmix_allgather(); allgather.size > 1) return allgather;
  }
  if (!is_set(frames::kAgentVariable)) refuse_if_several("HOROVOD_SIZE");
  refuse_if_several("OMPI_COMM_WORLD_SIZE");
  refuse_if_several("PMI_SIZE");
  if (is_set("PMI_PORT")) {
    fail(ErrorKind::invalid_argument,
         "PMI_PORT is set: this mpirun offers PMI on a port, which is not supported. Leave out its "
         "-pmi-port option, import mpi4py.MPI before init(), or start the job with hvdrun");
  }
  const bool under_torchrun = is_under_torchrun();
  if (counts_several("SLURM_STEP_NUM_TASKS") && !mpirun_of_one && !under_torchrun) {
    lock = lock_rank(RankSource::slurm, "SLURM_PROCID");
    return slurm_directory_allgather();
  }
  refuse_if_several("WORLD_SIZE",
                    "Start the job with hvdrun, give a Python program RANK, MASTER_ADDR and "
                    "MASTER_PORT too");
  if (!under_torchrun) {
    refuse_if_several("PET_NNODES",
                      "Put hvdrun, which reads Kubeflow's variables, in place of python, as in "
                      "`hvdrun train.py`");
  }
  return job_of_one();
}

}  // namespace

std::unique_ptr<Bootstrap> find_bootstrap(const BootstrapAllgather* callers,
                                          frames::CommitState commit_state,
                                          Duration start_timeout) {
  // Once a process has joined hvdrun's job, what it then does to its variables starts no other.
  static pid_t agents_worker = 0;
  const std::string agent = environment_text(frames::kAgentVariable);
  std::shared_ptr<Descriptor> lock;
  std::unique_ptr<Bootstrap> found;
  if (!agent.empty() && (agents_worker == ::getpid() || !has_inner_job())) {
    const auto holder = rank_lock_holder(rank_lock_name(RankSource::hvdrun));
    const bool is_child = holder && holder != ::getpid();
    if (is_child && (has_inner_launcher() || environment_text("HOROVOD_SIZE") == "1")) {
      return allgather_bootstrap(job_of_one(), start_timeout);
    }
    lock = lock_rank(RankSource::hvdrun, "HOROVOD_RANK");
    found = agent_bootstrap(
        agent, {.worker = environment_text(frames::kWorkerVariable), .commit_state = commit_state});
    agents_worker = ::getpid();
  } else if (callers != nullptr) {
    lock = lock_callers_rank(*callers);
    found = allgather_bootstrap(*callers, start_timeout);
  } else {
    found = allgather_bootstrap(find_allgather(lock), start_timeout);
  }
  found->keep(std::move(lock));
  return found;
}

}  // namespace hvd
