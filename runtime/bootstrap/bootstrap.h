#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/frames.h"
#include "runtime/base/cancel_check.h"
#include "runtime/base/clock.h"
#include "runtime/base/descriptor.h"
#include "runtime/base/reactor.h"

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
  virtual void blame(int /*rank*/) {}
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

struct BootstrapAllgather;

// Takes the first that applies: hvdrun's agent, unless its worker has started another launcher's
// job; the caller's allgather; another launcher that the environment shows; a job of one. Throws if
// another process has this one's rank. Only one thread may call it at a time.
std::unique_ptr<Bootstrap> find_bootstrap(const BootstrapAllgather* callers,
                                          frames::Holding holding, Duration start_timeout);

}  // namespace hvd
