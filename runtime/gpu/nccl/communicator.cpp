#include "runtime/gpu/nccl/communicator.h"

#include "common/error.h"
#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/gpu/device/polling.h"

namespace hvd::gpu {
namespace {

// How long an abort waits for a blocked call, which mostly fails by itself once a peer is gone.
constexpr std::chrono::seconds kBlockedCallTimeout{1};

int make_call(const NcclCall& call, ncclComm* handle, Stream stream) {
  const Nccl& api = nccl();
  const auto& [function, input, output, count, group_rank, type, reduction] = call;
  switch (function) {
    case NcclCall::Function::all_reduce:
      return api.ncclAllReduce(input, output, count, type, reduction, handle, stream);
    case NcclCall::Function::reduce:
      return api.ncclReduce(input, output, count, type, reduction, group_rank, handle, stream);
    case NcclCall::Function::reduce_scatter:
      return api.ncclReduceScatter(input, output, count, type, reduction, handle, stream);
    case NcclCall::Function::broadcast:
      return api.ncclBroadcast(input, output, count, type, group_rank, handle, stream);
    case NcclCall::Function::all_gather:
      return api.ncclAllGather(input, output, count, type, handle, stream);
    case NcclCall::Function::send:
      return api.ncclSend(input, count, type, group_rank, handle, stream);
    case NcclCall::Function::receive:
      break;
  }
  return api.ncclRecv(output, count, type, group_rank, handle, stream);
}

}  // namespace

void Communicator::connect(const CancelCheck& check_cancel) {
  const std::lock_guard lock(in_nccl_);
  check_cancel();
  if (handle_ != nullptr) return;
  const Nccl& api = nccl();
  config_.blocking = api.version >= kNcclDefersEveryLaunch ? 1 : 0;
  in_init_ = true;
  const int result =
      api.ncclCommInitRankConfig != nullptr
          ? api.ncclCommInitRankConfig(&created_, size_, id_, my_group_rank_, &config_)
          : api.ncclCommInitRank(&created_, size_, id_, my_group_rank_);
  handle_ = created_;
  in_init_ = false;
  settle(result);
}

void Communicator::launch(std::span<const NcclCall> calls, Stream stream,
                          const CancelCheck& check_cancel) {
  if (calls.empty()) return;
  const std::lock_guard lock(in_nccl_);
  check_cancel();
  const Nccl& api = nccl();
  api.check(api.ncclGroupStart());
  try {
    for (const NcclCall& each : calls) api.check(make_call(each, created_, stream));
  } catch (const Error&) {
    api.ncclGroupEnd();
    throw;
  }
  settle(api.ncclGroupEnd());
  // Before 2.26.2, a deferred launch leaves this thread's group pointing at the communicator, and
  // the next launch on another one crashes. Any call that needs it to be ready clears that.
  int members = 0;
  api.check(api.ncclCommCount(created_, &members));
}

// While a launch is in progress its kernel may not be on the stream yet. Some releases return
// success from a call that they have deferred, so the communicator's state is what counts.
void Communicator::settle(int result) {
  const Nccl& api = nccl();
  api.check(result);
  poll_until([&] {
    // Before 2.19 only the thread that made a call can abort it, since NCCL finds the job through
    // thread-local state. And the job points into that thread's storage until then.
    if (aborting_) {
      abort();
      fail(ErrorKind::aborted, "the communicator was aborted");
    }
    api.check(api.ncclCommGetAsyncError(created_, &result));
    return result != kNcclInProgress;
  });
  api.check(result);
}

void Communicator::check() {
  const std::unique_lock lock(in_nccl_, std::try_to_lock);
  if (!lock || handle_ == nullptr) return;
  int state = kNcclSuccess;
  nccl().check(nccl().ncclCommGetAsyncError(handle_, &state));
  nccl().check(state);
}

void Communicator::begin_close(bool abort) {
  if (abort) aborting_ = true;
  if (closing_.exchange(true)) return;
  start_thread("hvd-nccl-close", [self = shared_from_this()] {
    try {
      self->close();
    } catch (const Error& error) {
      log(LogLevel::debug, cat("closing a communicator: ", error.what()));
    }
    self->closed_ = true;
  }).detach();
}

void Communicator::abort() {
  if (ncclComm* const handle = handle_.exchange(nullptr))
    nccl().check(nccl().ncclCommAbort(handle));
}

void Communicator::close() {
  const Nccl& api = nccl();
  // A context that a kernel has broken may refuse to become current, and the abort is still due.
  std::optional<Gpu::Scope> scope;
  try {
    scope.emplace(gpu_);
  } catch (const Error&) {
    aborting_ = true;
  }
  std::unique_lock lock(in_nccl_, std::defer_lock);
  // NCCL's guide calls it unsafe to abort under a blocked call. But from 2.14 such a call returns
  // as soon as it sees the abort, and the only other way to free the stream is to kill the process.
  while (!lock.try_lock_for(kBlockedCallTimeout)) {
    if (aborting_ && api.ncclCommInitRankConfig != nullptr) abort();
  }
  if (handle_ == nullptr) return;
  try {
    if (!aborting_ && api.ncclCommFinalize != nullptr) settle(api.ncclCommFinalize(handle_));
  } catch (const Error&) {
    aborting_ = true;
  }
  if (aborting_) return abort();
  api.check(api.ncclCommDestroy(handle_.exchange(nullptr)));
}

}  // namespace hvd::gpu
