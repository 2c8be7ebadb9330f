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

// The little that ranks need from outside to find each other. One serves one generation.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // Returns when all ranks have called it.
  virtual frames::Assignment join(const CancelCheck& check_cancel) = 0;
  // Collective: everyone's bytes, by rank.
  virtual std::vector<std::string> exchange(const std::string& mine,
                                            const CancelCheck& check_cancel) = 0;

  // After the last exchange, until stop_watching(): has the reactor call `on_abort` if the job is
  // stopped from outside.
  virtual void watch(Reactor& /*reactor*/,
                     const std::function<void(const std::string&)>& /*on_abort*/) {}
  virtual void stop_watching() {}
  // Any thread: tells whoever started the job that this rank fails because another is gone.
  virtual void blame(int /*rank*/) {}
  // Any thread: tells them that this rank has waited for the stall warning time, or for the
  // shutdown time.
  virtual void report_stall(bool /*fatal*/) {}
  // Any thread: tells them that this process may never end by itself.
  virtual void ask_to_be_killed(const std::string& /*reason*/) {}

  // Any thread, and only elastic jobs: the Notice, Returning and Fatal of proto/frames.h.
  [[nodiscard]] virtual int changes() const { return 0; }
  virtual void announce_return() {}
  virtual void fail_job(const std::string& /*reason*/) {}

  // Holds the lock of common/rank_lock.h for as long as this generation lasts.
  void keep(std::shared_ptr<Descriptor> rank_lock) { rank_lock_ = std::move(rank_lock); }

 private:
  std::shared_ptr<Descriptor> rank_lock_;
};

struct BootstrapAllgather;

// hvdrun's agent, unless its worker has started another launcher's job; else the caller's courier,
// unless null; else whatever other launcher the environment shows; else a job of one. Throws if
// another process has this one's rank. Only one thread may call it at a time.
std::unique_ptr<Bootstrap> find_bootstrap(const BootstrapAllgather* callers,
                                          frames::Holding holding, Duration start_timeout);

}  // namespace hvd
