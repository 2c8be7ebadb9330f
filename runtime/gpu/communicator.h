#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "runtime/base/checkpoint.h"
#include "runtime/gpu/gpu.h"
#include "runtime/gpu/nccl_api.h"

namespace hvd::gpu {

// One call of an NCCL function, whose documentation gives the meaning of `count`.
struct NcclCall {
  enum class Function { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

  Function function = Function::all_reduce;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;
  int member = 0;  // The root or the peer.
  NcclType type = NcclType::uint8;
  NcclReduction reduction = NcclReduction::sum;
};

// An NCCL communicator. From NCCL 2.14 on no call blocks, and we poll instead, so that a failure
// can always get the thread out of NCCL, which must happen before an abort. With older releases
// connect() and launch() can block for good.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const Gpu& gpu, const UniqueId& id, int size, int my_member)
      : gpu_(gpu), id_(id), size_(size), my_member_(my_member) {}

  // For the issuing thread. `checkpoint` is called while NCCL is busy; if it or NCCL throws, only
  // an abort may follow.
  void connect(const Checkpoint& checkpoint);
  // Returns when the calls are on the stream, as one group.
  void launch(std::span<const NcclCall> calls, Stream stream, const Checkpoint& checkpoint);

  // Throws if NCCL has noticed a failure. Never blocks.
  void check();

  // Frees the communicator on a new thread: NCCL waits there for the other ranks and for every
  // kernel on the device, so several communicators can only be aborted at the same time. An abort
  // also stops the kernels, and overtakes a close where NCCL allows that.
  void begin_close(bool abort);
  [[nodiscard]] bool closed() const { return closed_; }

 private:
  [[nodiscard]] int call(const NcclCall& call, Stream stream) const;
  void settle(int result, const Checkpoint& checkpoint) const;
  void close();

  const Gpu& gpu_;
  const UniqueId id_;
  const int size_;
  const int my_member_;
  std::mutex in_nccl_;  // NCCL allows one thread at a time on a communicator.
  NcclConfig config_;
  ncclComm* handle_ = nullptr;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> aborting_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace hvd::gpu
