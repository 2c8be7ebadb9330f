#include "runtime/gpu/communicator.h"

#include <utility>

#include "common/error.h"
#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/gpu/polling.h"

namespace hvd::gpu {

void Communicator::connect(const Checkpoint& checkpoint) {
  const std::lock_guard lock(in_nccl_);
  checkpoint();
  if (handle_ != nullptr) return;
  const Nccl& api = nccl();
  settle(api.ncclCommInitRankConfig != nullptr
             ? api.ncclCommInitRankConfig(&handle_, size_, id_, my_member_, &config_)
             : api.ncclCommInitRank(&handle_, size_, id_, my_member_),
         checkpoint);
}

void Communicator::launch(std::span<const NcclCall> calls, Stream stream,
                          const Checkpoint& checkpoint) {
  if (calls.empty()) return;
  const std::lock_guard lock(in_nccl_);
  checkpoint();
  const Nccl& api = nccl();
  api.check(api.ncclGroupStart());
  try {
    for (const NcclCall& each : calls) api.check(call(each, stream));
  } catch (const Error&) {
    api.ncclGroupEnd();
    throw;
  }
  settle(api.ncclGroupEnd(), checkpoint);
}

int Communicator::call(const NcclCall& call, Stream stream) const {
  const Nccl& api = nccl();
  const auto& [function, input, output, count, member, type, reduction] = call;
  switch (function) {
    case NcclCall::Function::all_reduce:
      return api.ncclAllReduce(input, output, count, type, reduction, handle_, stream);
    case NcclCall::Function::reduce:
      return api.ncclReduce(input, output, count, type, reduction, member, handle_, stream);
    case NcclCall::Function::reduce_scatter:
      return api.ncclReduceScatter(input, output, count, type, reduction, handle_, stream);
    case NcclCall::Function::broadcast:
      return api.ncclBroadcast(input, output, count, type, member, handle_, stream);
    case NcclCall::Function::all_gather:
      return api.ncclAllGather(input, output, count, type, handle_, stream);
    case NcclCall::Function::send:
      return api.ncclSend(input, count, type, member, handle_, stream);
    case NcclCall::Function::receive:
      break;
  }
  return api.ncclRecv(output, count, type, member, handle_, stream);
}

// While a launch is in progress its kernel may not be on the stream yet. Some releases return
// success from a call that they have deferred, so the communicator's state is what counts.
void Communicator::settle(int result, const Checkpoint& checkpoint) const {
  const Nccl& api = nccl();
  api.check(result);
  poll_until([&] {
    api.check(api.ncclCommGetAsyncError(handle_, &result));
    if (result == kNcclInProgress) checkpoint();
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

void Communicator::close() {
  const std::lock_guard lock(in_nccl_);
  if (handle_ == nullptr) return;
  const Nccl& api = nccl();
  // A context that a kernel has broken may refuse to become current, and the abort is still due.
  std::optional<Gpu::Scope> scope;
  try {
    scope.emplace(gpu_);
    if (!aborting_ && api.ncclCommFinalize != nullptr) {
      settle(api.ncclCommFinalize(handle_), [&] {
        if (aborting_) fail(ErrorKind::aborted, "it is being aborted");
      });
    }
  } catch (const Error&) {
    aborting_ = true;
  }
  ncclComm* const handle = std::exchange(handle_, nullptr);
  api.check(aborting_ ? api.ncclCommAbort(handle) : api.ncclCommDestroy(handle));
}

}  // namespace hvd::gpu
