#include "runtime/api/interception.h"

#include <cstring>
#include <mutex>

#include "runtime/gpu/device/gpu.h"

namespace hvd::interception {
namespace {

std::mutex mutex;
hvd_interceptor current = nullptr;
void* current_context = nullptr;
thread_local bool is_intercepting = false;

std::string signature_of(Request request) {
  request.splits.clear();
  for (TensorSpec& tensor : request.tensors) {
    tensor.is_shared = false;
    if (request.is_uneven()) tensor.shape.front() = 0;
  }
  std::string signature;
  request.encode(signature);
  return signature;
}

// A GPU copy is ordered after the work on `stream`, and is over when this returns.
void copy(const Operation& op, void* to, const void* from, size_t bytes, gpu::Stream stream) {
  if (bytes == 0) return;
  if (!op.request.on_device) return void(std::memcpy(to, from, bytes));
  gpu::copy_async(to, from, bytes, stream);
  gpu::cuda().cuStreamSynchronize(stream);
}

void replay(Operation& op, const std::byte* result) {
  op.measure_results(1, 0);
  std::optional<gpu::Gpu::Scope> scope;
  if (op.request.on_device) scope.emplace(gpu::Gpu::get(op.device));
  for (const Buffer& buffer : op.buffers) {
    copy(op, buffer.output, result, buffer.result_bytes, static_cast<gpu::Stream>(op.stream));
    result += buffer.result_bytes;
  }
  op.advance(Operation::Stage::ended);
}

void ask(hvd_interception& call) {
  std::unique_lock lock(mutex);
  const hvd_interceptor interceptor = current;
  void* const context = current_context;
  lock.unlock();
  if (interceptor == nullptr || is_intercepting) return;
  call.struct_size = sizeof call;
  is_intercepting = true;
  const hvd_status status = interceptor(context, &call);
  is_intercepting = false;
  if (status == HVD_OK) return;
  fail(status == HVD_MISMATCH ? ErrorKind::mismatch : ErrorKind::aborted,
       call.error != nullptr ? call.error : "the interceptor refused the operation");
}

}  // namespace

void set(hvd_interceptor interceptor, void* context) {
  const std::lock_guard lock(mutex);
  current = interceptor;
  current_context = context;
  is_on = interceptor != nullptr;
}

std::byte* intercept(Operation& op) {
  const std::string signature = signature_of(op.request);
  const bool is_replayable = works_in_place(op.request.kind) || op.request.kind == OpKind::barrier;
  hvd_interception call{};
  call.name = op.request.name.c_str();
  call.signature = signature.data();
  call.signature_bytes = signature.size();
  call.result_bytes = is_replayable ? static_cast<int64_t>(op.request.bytes()) : -1;
  ask(call);
  if (!is_replayable) return nullptr;
  if (call.replay == nullptr) return static_cast<std::byte*>(call.record);
  replay(op, static_cast<const std::byte*>(call.replay));
  return nullptr;
}

void intercept_in_set(OpKind kind, const hvd_options& options) {
  const bool named = options.name != nullptr && options.name[0] != '\0';
  const std::string name = cat(name_of(kind), '.', named ? options.name : "noname.");
  hvd_interception call{};
  call.name = name.c_str();
  call.process_set = options.process_set;
  call.signature = "";
  call.result_bytes = -1;
  ask(call);
}

void record(Operation& op, std::byte* destination) {
  std::optional<gpu::Gpu::Scope> scope;
  gpu::Stream stream = nullptr;
  if (op.request.on_device) {
    op.wait_for(Operation::Stage::ended, kNever);
    if (op.error() != nullptr) return;
    const gpu::Gpu& device = gpu::Gpu::get(op.device);
    scope.emplace(device);
    stream = device.copy_stream();
  }
  for (const Buffer& buffer : op.buffers) {
    copy(op, destination, buffer.output, buffer.result_bytes, stream);
    destination += buffer.result_bytes;
  }
  *destination = std::byte{1};
}

}  // namespace hvd::interception
