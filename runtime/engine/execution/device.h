// The interface between the engine, which agrees on operations, and whatever runs them on GPUs.
//
// Each process set agrees on its own operations, which orders them within the set. Overlapping sets
// also need one order across sets, or their communicators deadlock. So a batch that will use a
// communicator waits for a grant, and grants are handed out in the global set's rounds: every rank
// sees the same sequence of them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/operation.h"

namespace hvd {

// How long a rank that shuts down waits for operations that its program has not waited for.
inline constexpr std::chrono::milliseconds kLinger{250};

// A process set at a moment when all its members are in the same DeviceBackend::run call. Its
// collective methods must be called by all of them alike, and throw if a member is lost.
class HostCollectives {
 public:
  virtual ~HostCollectives() = default;
  // Identifies the set on every rank, and is never reused. The global set's is 0.
  [[nodiscard]] virtual uint64_t context_id() const = 0;
  [[nodiscard]] virtual const std::vector<int>& ranks() const = 0;
  [[nodiscard]] virtual int my_group_rank() const = 0;
  // Returns a text like "rank 3 on host2".
  [[nodiscard]] virtual std::string describe(int group_rank) const = 0;

  // Returns every member's bytes, by group rank.
  virtual std::vector<std::string> exchange(const std::string& mine) = 0;
  // Runs agreed operations whose buffers are in host memory, with the CPU's exact semantics.
  // Results that exceed output_capacity get storage. Leaves their stage alone.
  virtual void run_on_host(std::span<Operation* const> operations) = 0;
};

class DeviceBackend {
 public:
  // Stops the backend's threads. After it, no operation's buffers are touched.
  virtual ~DeviceBackend() = default;

  // The submitting thread calls this. It checks the device and marks the point on `op.stream` at
  // which the inputs are ready. Throws if the operation cannot be accepted.
  virtual void accept(Operation& op) = 0;

  // Takes over the GPU operations of one round, in an order that all members share, and from then
  // on advances or fails them. rows_by_member and the results' extents are set. An allreduce whose
  // inputs and outputs are null stands in for a rank that has joined: it was not accept()ed, its
  // device is the one given to join (maybe -1), and it contributes the neutral element. Returns
  // whether a batch now waits for a grant, which must be the same on all members.
  virtual bool run(HostCollectives& set, std::vector<OperationPtr> operations) = 0;

  // Takes over one operation of the global set that has not been agreed, as its next batch and with
  // its grant. Sets launched_ahead, or returns false if the operation would need the other ranks'
  // hosts. It does not block.
  virtual bool launch_ahead(const OperationPtr& op) = 0;
  // Launches `op` on this thread, unless the backend's own thread has earlier work to launch.
  virtual void help_to_launch(const Operation& op) = 0;
  // The oldest operation that was launched ahead has been agreed. Only now can it end well.
  virtual void confirm_launch() = 0;
  // No more operations will be agreed. Those that have been still finish, and then all fail.
  virtual void fail_after_confirmed(const Error& error) = 0;

  // Implements hvd_check_results. Returns false at the deadline.
  virtual bool check_results(Time deadline) = 0;

  // The next grant goes to this set's oldest waiting batch, which run() may be about to deliver on
  // another thread. Only members are told.
  virtual void grant_launch(uint64_t context_id) = 0;

  // The set has been removed on all ranks; batches that it has delivered still run.
  virtual void forget_set(uint64_t context_id) = 0;
  // Returns whether any of those has yet to run, so that this rank still needs the set's grants.
  [[nodiscard]] virtual bool has_batches_of(uint64_t context_id) = 0;

  // This rank is about to shut down, and the engines still run. Waits briefly for accepted
  // operations to be issued: ranks that left in the middle of a round would not agree on whether it
  // took place, and those who thought so would wait on their GPUs for the others.
  virtual void linger() = 0;

  // The global set has ended, as it does when any rank shuts down. Batches that have had their
  // grant still run, and all others fail.
  virtual void end_grants(const Error& reason) = 0;

  // A rank is gone without hvd_shutdown. The calling thread must not block.
  virtual void peer_died(const Error& error) = 0;

  // Fails everything in flight and all that follows. The calling thread must not block.
  virtual void abort(const Error& error) = 0;
};

}  // namespace hvd
