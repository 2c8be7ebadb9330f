#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/frames.h"
#include "runtime/base/clock.h"
#include "runtime/transport/peer_table.h"
#include "runtime/transport/tcp/acceptor.h"

namespace hvd {

// What ranks need from outside to find each other. One object serves one generation.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // Returns when all ranks have called it.
  virtual frames::Assignment join(const CancelCheck& check_cancel) = 0;
  // Returns every rank's bytes, by rank. It is collective.
  virtual std::vector<std::string> exchange(const std::string& mine,
                                            const CancelCheck& check_cancel) = 0;

  // From the last exchange until stop_watching(), the reactor calls `on_abort` if the job is
  // stopped from outside.
  virtual void watch(Reactor& /*reactor*/,
                     const std::function<void(const std::string&)>& /*on_abort*/) {}
  virtual void stop_watching() {}
  // Any thread may call the rest. This tells the launcher that a lost peer has failed this rank.
  virtual void blame(const frames::PeerLost& /*lost*/) {}
  // Tells the launcher that this rank has waited for the stall warning or shutdown time.
  virtual void report_stall(bool /*fatal*/) {}
  // Tells the launcher that this process may never end by itself.
  virtual void ask_to_be_killed(const std::string& /*reason*/) {}

  // These are for elastic jobs: see Notice, Returning and Fatal in proto/frames.h.
  [[nodiscard]] virtual int changes() const { return 0; }
  virtual void announce_return() {}
  virtual void fail_job(const std::string& /*reason*/) {}

  // Holds the lock of common/rank_lock.h for as long as this generation lasts.
  void keep(std::shared_ptr<Descriptor> rank_lock) { rank_lock_ = std::move(rank_lock); }

 private:
  std::shared_ptr<Descriptor> rank_lock_;
};

// Bootstraps through hvdrun's agent on this host, by the protocol of proto/frames.h.
std::unique_ptr<Bootstrap> agent_bootstrap(const std::string& socket_name, frames::Join request);

// Without hvdrun's agent, whatever started the job only has to carry a few bytes among all ranks.
// Hosts, local ranks and the secret are then worked out here.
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

// Takes the first that applies: hvdrun's agent, unless its worker has started another launcher's
// job; the caller's allgather; another launcher that the environment shows; a job of one. Throws if
// another process has this one's rank. Only one thread may call it at a time.
std::unique_ptr<Bootstrap> find_bootstrap(const BootstrapAllgather* callers,
                                          frames::CommitState commit_state, Duration start_timeout);

// Starts listening, and learns how to reach every other rank. It is collective. A job on one node
// listens on no network address, and one on a single network stack only on loopback.
PeerTable discover_peers(const frames::Assignment& assignment, const Settings& settings,
                         Bootstrap& bootstrap, Acceptor& acceptor, const CancelCheck& check_cancel);

}  // namespace hvd
