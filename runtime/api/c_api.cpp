#include "runtime/api/arguments.h"
#include "runtime/api/communicator.h"
#include "runtime/api/interception.h"
#include "runtime/api/process.h"
#include "runtime/api/thread_state.h"
#include "runtime/base/shared_block.h"
#include "runtime/gpu/libraries/nccl_api.h"
#include "runtime/include/hvd.h"

using namespace hvd;
using Stage = Operation::Stage;

struct hvd_op {
  OperationPtr op;
  std::weak_ptr<Engine> engine;  // A collective has the first of these two.
  std::weak_ptr<Messenger> messenger;
  std::atomic<std::byte*> record = nullptr;  // See hvd_interception.
  unsigned fork_count = process::fork_count();
  std::atomic<bool> uses_buffers = false;

  void free_buffers() {
    if (uses_buffers && uses_buffers.exchange(false)) process::buffers_in_use().remove(*op);
  }
};

namespace {

Time deadline_in(double timeout_seconds) {
  return timeout_seconds >= 0 ? Clock::now() + from_seconds(timeout_seconds) : kNever;
}

hvd_status wait(hvd_op& handle, Stage stage, double timeout_seconds) {
  Operation& op = *handle.op;
  if (op.stage() < stage) {
    if (handle.fork_count != process::fork_count()) {
      fail(ErrorKind::aborted, "'", op.request.name, "' was submitted before this process forked");
    }
    if (timeout_seconds == 0) {
      // The submitter may have promised a wait, and then only ever poll.
      if (const auto engine = handle.engine.lock()) engine->queue().request_progress();
      if (const auto messenger = handle.messenger.lock()) messenger->request_progress();
      return HVD_PENDING;
    }
    const FlightRecorder::Blocked blocked;
    const Time deadline = deadline_in(timeout_seconds);
    const auto messenger = handle.messenger.lock();
    if (!(messenger ? messenger->wait(op, deadline)
                    : wait_for(op, handle.engine, stage, deadline))) {
      return HVD_PENDING;
    }
  }
  if (handle.record.load(std::memory_order_relaxed) != nullptr && op.error() == nullptr) {
    if (std::byte* record = handle.record.exchange(nullptr)) interception::record(op, record);
  }
  handle.free_buffers();
  const Error* error = op.error();
  return error != nullptr ? report(*error) : HVD_OK;
}

// Returns the outcome of an operation that has ended, for a caller that has no handle to it.
hvd_status outcome(const Operation& op) {
  if (const Error* error = op.error()) return report(*error);
  for (const Buffer& buffer : op.buffers) {
    if (op.request.is_uneven() && buffer.result_bytes > buffer.output_capacity) {
      fail(ErrorKind::invalid_argument, "the result of '", op.request.name, "' has ",
           buffer.result_bytes, " bytes, but output_capacity is ", buffer.output_capacity,
           ". Pass an hvd_op to receive results of any size");
    }
  }
  return HVD_OK;
}

hvd_status submit(OpKind kind, const hvd_tensor* tensors, size_t count, const hvd_options* given,
                  hvd_op** out) {
  return guarded([&] {
    if (out != nullptr) *out = nullptr;
    const auto options = read_struct<hvd_options>(given, HVD_OPTIONS_INIT, "hvd_options");
    ThreadState& state = ThreadState::current();
    hvd_comm* const comm = options.comm;
    const bool is_intercepted =
        comm == nullptr && interception::is_on.load(std::memory_order_relaxed);
    if (is_intercepted && options.process_set != HVD_GLOBAL_SET) {
      interception::intercept_in_set(kind, options);
    }
    const auto subset = options.process_set == HVD_GLOBAL_SET || comm != nullptr
                            ? nullptr
                            : process::runtime()->member_set(options.process_set);
    const ProcessSet& set = comm != nullptr ? comm->usable_set()
                            : subset        ? *subset
                                            : state.global_set();
    OperationPtr op = state.new_operation();
    const bool numbered =
        describe_operation(*op, kind, tensors, count, options, set) && comm == nullptr;
    const bool wait_follows = out == nullptr || (options.flags & HVD_FLAG_WAIT_FOLLOWS) != 0;
    const WaitHint hint = wait_follows ? WaitHint::next : WaitHint::later;
    if (wait_follows && !is_intercepted) state.repeated_calls.consider(op, options);
    const bool is_message = is_point_to_point(kind) && !op->request.on_device;
    process::buffers_in_use().check(*op);
    if (comm != nullptr) comm->enrol(*op);
    std::byte* const record = is_intercepted && !subset ? interception::intercept(*op) : nullptr;
    std::optional<FlightRecorder::Blocked> blocked;
    if (out == nullptr) blocked.emplace();
    if (op->stage() == Stage::ended) {
      // The interceptor has supplied the result.
    } else if (is_message) {
      set.messenger->submit(op, set.ranks, hint);
      if (out == nullptr && op->stage() != Stage::ended) set.messenger->wait(*op, kNever);
    } else if (op->request.on_device) {
      process::runtime()->submit(set, op, numbered, hint);
      if (out == nullptr) wait_for(*op, set.engine, Stage::ended, kNever);
    } else if (out == nullptr) {
      set.engine->run(op, numbered);
    } else {
      set.engine->queue().submit(op, numbered, hint);
    }
    if (out != nullptr) {
      // A caller that waits at once submits nothing meanwhile.
      if (!wait_follows) process::buffers_in_use().add(*op);
      *out = new hvd_op{.op = std::move(op),
                        .engine = is_message ? nullptr : set.engine,
                        .messenger = is_message ? set.messenger : nullptr,
                        .record = record,
                        .uses_buffers = !wait_follows};
      return HVD_OK;
    }
    const hvd_status status = outcome(*op);
    if (record != nullptr && status == HVD_OK) interception::record(*op, record);
    state.recycle(std::move(op));
    return status;
  });
}

// This skips most checks if the call repeats one of this thread's.
hvd_status submit_one(OpKind kind, const hvd_tensor* tensor, const hvd_options* options,
                      hvd_op** out) {
  const bool may_repeat =
      tensor != nullptr && options != nullptr && tensor->struct_size == sizeof *tensor &&
      options->struct_size == sizeof *options && options->process_set == HVD_GLOBAL_SET &&
      (out == nullptr || (options->flags & HVD_FLAG_WAIT_FOLLOWS) != 0) &&
      !interception::is_on.load(std::memory_order_relaxed);
  ThreadState& state = ThreadState::current();
  const RepeatedCalls::Call* call =
      may_repeat ? state.repeated_calls.find(kind, *tensor, *options) : nullptr;
  if (call == nullptr) return submit(kind, tensor, 1, options, out);
  return guarded([&] {
    if (out != nullptr) *out = nullptr;
    hvd_comm* const comm = options->comm;
    const ProcessSet& set = comm != nullptr ? comm->usable_set() : state.global_set();
    Operation& op = *call->op;
    const bool is_message = kind != OpKind::allreduce;
    if (is_message) address_message(op, set);
    process::buffers_in_use().check(op);
    if (comm != nullptr) comm->enrol(op);
    is_message ? set.messenger->submit(call->op, set.ranks, WaitHint::next)
               : set.engine->submit_repeat(call->op, comm == nullptr && call->name.empty());
    if (out != nullptr) {
      *out = new hvd_op{.op = call->op,
                        .engine = is_message ? nullptr : set.engine,
                        .messenger = is_message ? set.messenger : nullptr};
      return HVD_OK;
    }
    if (op.stage() != Stage::ended) {
      const FlightRecorder::Blocked blocked;
      is_message ? void(set.messenger->wait(op, kNever)) : set.engine->help(op, kNever);
    }
    return op.error() != nullptr ? report(*op.error()) : HVD_OK;
  });
}

// Join has no tensor, and its result is at index 0.
const Buffer& result_buffer(hvd_op* handle, size_t index) {
  static const Buffer none;
  const Operation& op = *required(handle, "op").op;
  if (const Error* error = op.error()) throw Error(*error);
  if (op.stage() < Stage::issued) {
    fail(ErrorKind::invalid_argument, "'", op.request.name, "' has not finished");
  }
  if (index >= std::max<size_t>(op.buffers.size(), 1)) {
    fail(ErrorKind::invalid_argument, "'", op.request.name, "' has no tensor ", index);
  }
  return op.buffers.empty() ? none : op.buffers[index];
}

int32_t publish(gpu::LibraryInfo info, const char** description) {
  std::string& text = ThreadState::current().last_library_text;
  text = std::move(info.text);
  if (description != nullptr) *description = text.c_str();
  return info.version;
}

}  // namespace

const char* hvd_last_error(void) {
  return ThreadState::current().last_error.c_str();
}

const char* hvd_version(void) {
  return HVDRUN_VERSION;
}

hvd_status hvd_init(const hvd_init_options* options) {
  return guarded([&] {
    process::init(
        read_struct<hvd_init_options>(options, HVD_INIT_OPTIONS_INIT, "hvd_init_options"));
  });
}

hvd_status hvd_shutdown(void) {
  return guarded(process::shutdown);
}

int hvd_is_initialized(void) {
  return process::is_initialized() ? 1 : 0;
}

hvd_status hvd_get_topology(hvd_topology* topology) {
  return guarded([&] { write_struct(topology, process::topology(), "hvd_topology"); });
}

hvd_status hvd_get_membership(hvd_membership* membership) {
  return guarded([&] { write_struct(membership, process::membership(), "hvd_membership"); });
}

hvd_status hvd_prepare_to_rejoin(uint64_t commit, int intact) {
  return guarded([&] { process::prepare_to_rejoin({commit, intact != 0}); });
}

hvd_status hvd_fail_job(const char* reason) {
  return guarded([&] { process::runtime()->bootstrap().fail_job(&required(reason, "reason")); });
}

hvd_status hvd_set_interceptor(hvd_interceptor interceptor, void* context) {
  return guarded([&] { interception::set(interceptor, context); });
}

hvd_status hvd_add_process_set(const int32_t* ranks, size_t count, int32_t* id) {
  return guarded([&] {
    int32_t& result = required(id, "id");
    if (count > 0) required(ranks, "ranks");
    result = process::runtime()->add_process_set({ranks, ranks + count});
  });
}

hvd_status hvd_remove_process_set(int32_t id) {
  return guarded([&] { process::runtime()->remove_process_set(id); });
}

hvd_status hvd_get_process_set(int32_t id, int32_t* size, int32_t* place) {
  return guarded([&] {
    const std::shared_ptr<Runtime> runtime = process::runtime();
    const auto set = runtime->find_set(id);
    const auto own = std::ranges::lower_bound(set->ranks, runtime->assignment().rank);
    required(size, "size") = static_cast<int32_t>(set->ranks.size());
    required(place, "place") = set->engine ? static_cast<int32_t>(own - set->ranks.begin()) : -1;
  });
}

hvd_status hvd_find_process_set(const int32_t* ranks, size_t count, int32_t* id) {
  return guarded([&] {
    required(id, "id") = process::runtime()->id_of_set({&required(ranks, "ranks"), count});
  });
}

hvd_status hvd_allreduce(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                         hvd_op** op) {
  if (count == 1) return submit_one(OpKind::allreduce, tensors, options, op);
  return submit(OpKind::allreduce, tensors, count, options, op);
}

hvd_status hvd_broadcast(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                         hvd_op** op) {
  return submit(OpKind::broadcast, tensors, count, options, op);
}

hvd_status hvd_allgather(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                         hvd_op** op) {
  return submit(OpKind::allgather, tensors, count, options, op);
}

hvd_status hvd_reducescatter(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                             hvd_op** op) {
  return submit(OpKind::reducescatter, tensors, count, options, op);
}

hvd_status hvd_alltoall(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op) {
  return submit(OpKind::alltoall, tensor, 1, options, op);
}

hvd_status hvd_reduce(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                      hvd_op** op) {
  return submit(OpKind::reduce, tensors, count, options, op);
}

hvd_status hvd_gather(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op) {
  return submit(OpKind::gather, tensor, 1, options, op);
}

hvd_status hvd_scatter(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op) {
  return submit(OpKind::scatter, tensor, 1, options, op);
}

hvd_status hvd_send(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op) {
  return submit_one(OpKind::send, tensor, options, op);
}

hvd_status hvd_receive(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op) {
  return submit_one(OpKind::receive, tensor, options, op);
}

hvd_status hvd_barrier(const hvd_options* options, hvd_op** op) {
  return submit(OpKind::barrier, nullptr, 0, options, op);
}

hvd_status hvd_join(const hvd_options* options, hvd_op** op) {
  return submit(OpKind::join, nullptr, 0, options, op);
}

hvd_status hvd_wait(hvd_op* op, double timeout_seconds) {
  return guarded([&] { return wait(required(op, "op"), Stage::ended, timeout_seconds); });
}

hvd_status hvd_wait_on_stream(hvd_op* op, void* stream, double timeout_seconds) {
  return guarded([&] {
    const hvd_status status = wait(required(op, "op"), Stage::issued, timeout_seconds);
    if (status == HVD_OK && op->op->device_work) op->op->device_work->order_before(stream);
    return status;
  });
}

hvd_status hvd_check_results(double timeout_seconds) {
  return guarded([&] {
    const std::shared_ptr<Runtime> runtime = process::runtime_if_any();
    return !runtime || runtime->check_results(deadline_in(timeout_seconds)) ? HVD_OK : HVD_PENDING;
  });
}

hvd_status hvd_cancel(hvd_op* op) {
  return guarded([&] {
    const auto messenger = required(op, "op").messenger.lock();
    const bool is_own = op->fork_count == process::fork_count();
    if (const auto runtime = is_own && op->op->device_work ? process::runtime_if_any() : nullptr) {
      return runtime->cancel(*op->op) ? HVD_OK : HVD_PENDING;
    }
    return messenger && is_own && messenger->cancel(*op->op) ? HVD_OK : HVD_PENDING;
  });
}

hvd_status hvd_get_result(hvd_op* op, size_t index, hvd_result* result) {
  return guarded([&] {
    const Buffer& buffer = result_buffer(op, index);
    const std::vector<int64_t>& splits = op->op->received_splits;
    write_struct(result,
                 {.data = buffer.output,
                  .bytes = buffer.result_bytes,
                  .rows = buffer.result_rows,
                  .received_splits = splits.data(),
                  .split_count = static_cast<int32_t>(splits.size()),
                  .last_joined_rank = op->op->last_joined_rank,
                  .source_rank = op->op->envelope.peer},
                 "hvd_result");
  });
}

hvd_status hvd_copy_result(hvd_op* op, size_t index, void* destination, void* stream) {
  return guarded([&] {
    const Buffer& buffer = result_buffer(op, index);
    if (buffer.result_bytes == 0 || destination == buffer.output) return;
    required(static_cast<char*>(destination), "destination");
    if (op->op->device_work) return op->op->device_work->copy_result(buffer, destination, stream);
    std::memcpy(destination, buffer.output, buffer.result_bytes);
  });
}

void hvd_release(hvd_op* op) {
  if (op == nullptr || op->fork_count != process::fork_count()) return;
  if (op->op->stage() == Stage::submitted) hvd_wait(op, 0);  // Someone must make progress.
  op->free_buffers();
  guarded([&] { ThreadState::current().recycle(std::move(op->op)); });
  delete op;
}

hvd_status hvd_alloc_shared(size_t bytes, void** memory) {
  return guarded([&] {
    required(memory, "memory") = nullptr;
    *memory = SharedBlock::allocate(bytes);
  });
}

hvd_status hvd_free_shared(void* memory) {
  return guarded([&] {
    if (memory != nullptr) SharedBlock::release(memory);
  });
}

int32_t hvd_find_cuda(const char** description) {
  return publish(gpu::find_driver(), description);
}

int32_t hvd_find_nccl(const char** description) {
  return publish(gpu::find_nccl(), description);
}

hvd_status hvd_start_timeline(const char* path, int mark_cycles) {
  return guarded(
      [&] { process::runtime()->start_timeline(&required(path, "path"), mark_cycles != 0); });
}

hvd_status hvd_stop_timeline(void) {
  return guarded([] { process::runtime()->stop_timeline(); });
}
