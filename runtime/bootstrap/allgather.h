// Rendezvous without hvdrun's agent. Whatever started the job only has to carry a few bytes among
// all ranks; hosts, local ranks and the secret are then worked out here.
#pragma once

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

struct Courier {
  using Exchange =
      std::function<std::vector<std::string>(const std::string& mine, const Checkpoint&)>;

  const char* origin = "";  // For messages.
  int rank = 0;
  int size = 1;
  Exchange exchange;  // As Rendezvous::exchange.
};

// `patience` limits each exchange.
std::unique_ptr<Rendezvous> courier_rendezvous(Courier courier, Duration patience);

// Each of these is for a process that has the variables named, and throws if it cannot work.

// PMI_FD: MPICH's and Intel's mpirun, and srun --mpi=pmi2.
Courier pmi1_courier();
// PMIX_NAMESPACE: Open MPI's mpirun, srun --mpi=pmix and jsrun.
Courier pmix_courier();
// SLURM_STEP_NUM_TASKS: any other srun. It uses files in a private directory that hosts share.
Courier slurm_directory_courier();

// Throws unless the variable holds a number that is not negative.
int required_number(const char* variable);

}  // namespace hvd
