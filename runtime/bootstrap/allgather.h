// Bootstrap without hvdrun's agent. Whatever started the job only has to carry a few bytes among
// all ranks; hosts, local ranks and the secret are then worked out here.
#pragma once

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

struct BootstrapAllgather {
  using Exchange =
      std::function<std::vector<std::string>(const std::string& mine, const CancelCheck&)>;

  const char* origin = "";  // For messages.
  int rank = 0;
  int size = 1;
  Exchange exchange;  // As Bootstrap::exchange.
};

// `timeout` limits each exchange.
std::unique_ptr<Bootstrap> allgather_bootstrap(BootstrapAllgather allgather, Duration timeout);

// Each of these is for a process that has the variables named, and throws if it cannot work.

// PMI_FD: MPICH's and Intel's mpirun, and srun --mpi=pmi2.
BootstrapAllgather pmi1_allgather();
// PMIX_NAMESPACE: Open MPI's mpirun, srun --mpi=pmix and jsrun.
BootstrapAllgather pmix_allgather();
// SLURM_STEP_NUM_TASKS: any other srun. It uses files in a private directory that hosts share.
BootstrapAllgather slurm_directory_allgather();

// Throws unless the variable holds a number that is not negative.
int required_number(const char* variable);

}  // namespace hvd
