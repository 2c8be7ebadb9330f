#include "runtime/rendezvous/rendezvous.h"

#include "common/error.h"
#include "runtime/base/settings.h"
#include "runtime/rendezvous/agent.h"
#include "runtime/rendezvous/courier.h"

namespace hvd {
namespace {

bool is_set(const char* variable) {
  return !environment_text(variable).empty();
}

bool counts_several(const char* variable) {
  return std::strtol(environment_text(variable).c_str(), nullptr, 10) > 1;
}

// The innermost launcher first: mpirun inside a Slurm job inherits Slurm's variables.
Courier find_courier() {
  if (is_set("PMI_FD") && counts_several("PMI_SIZE")) return pmi1_courier();
  const bool mpirun_of_one =
      environment_text("PMI_SIZE") == "1" || environment_text("OMPI_COMM_WORLD_SIZE") == "1";
  if (is_set("PMIX_NAMESPACE") && !mpirun_of_one) return pmix_courier();
  // Training as N separate jobs of one would look like success.
  const auto refuse_if_several = [](const char* variable) {
    if (!counts_several(variable)) return;
    fail(ErrorKind::invalid_argument, variable, "=", environment_text(variable),
         " says that this process is one of several ranks, but it has no way to find the others. "
         "Start the job with hvdrun, or unset the variable to run alone");
  };
  for (const char* variable : {"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    refuse_if_several(variable);
  }
  if (is_set("PMI_PORT")) {
    fail(ErrorKind::invalid_argument,
         "PMI_PORT is set: this mpirun offers PMI on a port, which is not supported. Leave out its "
         "-pmi-port option, import mpi4py.MPI before init(), or start the job with hvdrun");
  }
  if (counts_several("SLURM_STEP_NUM_TASKS") && !mpirun_of_one && !is_set("TORCHELASTIC_RUN_ID")) {
    return slurm_directory_courier();
  }
  refuse_if_several("WORLD_SIZE");
  return {"no launcher", 0, 1,
          [](const std::string& mine, const Checkpoint&) { return std::vector{mine}; }};
}

}  // namespace

std::unique_ptr<Rendezvous> find_rendezvous(const Courier* callers, frames::Holding holding,
                                            Duration start_timeout) {
  const std::string agent = environment_text(frames::kAgentVariable);
  if (!agent.empty()) {
    return agent_rendezvous(
        agent, {.worker = environment_text(frames::kWorkerVariable), .holding = holding});
  }
  return courier_rendezvous(callers != nullptr ? *callers : find_courier(), start_timeout);
}

}  // namespace hvd
