#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "runtime/base/clock.h"
#include "runtime/gpu/device/gpu.h"
#include "runtime/gpu/libraries/nccl_api.h"

namespace hvd::gpu {

// One call of an NCCL function, whose documentation gives the meaning of `count`.
struct NcclCall {
  enum class Function { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

  Function function = Function::all_reduce;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;
  int group_rank = 0;  // The root or the peer.
  NcclType type = NcclType::uint8;
  NcclReduction reduction = NcclReduction::sum;
};

// An NCCL communicator.
//
// From NCCL 2.14 to 2.22 no call blocks, and we poll instead, so that a failure can always get the
// thread out of NCCL before the abort. Later releases would start a thread for every such launch,
// and 2.26 hangs at random in that mode, so there calls block, as they do before 2.14. A call
// blocks for long only while it connects to a peer that has died.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const Gpu& gpu, const UniqueId& id, int size, int my_group_rank)
      : gpu_(gpu), id_(id), size_(size), my_group_rank_(my_group_rank) {}

  // One thread at a time may connect or launch. `check_cancel` is called before NCCL is; if either
  // throws, only an abort may follow.
  void connect(const CancelCheck& check_cancel);
  // Returns when the calls are on the stream, as one group.
  void launch(std::span<const NcclCall> calls, Stream stream, const CancelCheck& check_cancel);

  // Throws if NCCL has noticed a failure. Never blocks.
  void check();

  // Frees the communicator on a new thread: NCCL waits there for the other ranks and for every
  // kernel on the device, so several communicators can only be aborted at the same time. An abort
  // also stops the kernels, and overtakes a close where NCCL allows that.
  void begin_close(bool abort);
  [[nodiscard]] bool closed() const { return closed_ || is_left_behind(); }
  // An abort is due, but the creation blocks. No kernel can come of it, so nobody need wait.
  [[nodiscard]] bool is_left_behind() const { return aborting_ && in_init_; }

 private:
  void settle(int result);
  void abort();
  void close();

  const Gpu& gpu_;
  const UniqueId id_;
  const int size_;
  const int my_group_rank_;
  std::timed_mutex in_nccl_;  // NCCL allows one thread at a time on a communicator.
  NcclConfig config_;
  ncclComm* created_ = nullptr;  // NCCL may write this at any time until the creation has settled.
  std::atomic<ncclComm*> handle_ = nullptr;  // The same, until a thread takes it to free it.
  std::atomic<bool> in_init_ = false;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> aborting_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace hvd::gpu
