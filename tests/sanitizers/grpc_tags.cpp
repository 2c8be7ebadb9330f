// gRPC orders the start of an operation before its completion, in code that is not instrumented.
// These wrappers of its C functions repeat that order with atomics, one operation at a time.
#include <dlfcn.h>
#include <grpc/grpc.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace {

std::atomic<unsigned>& counter_of(const void* tag) {
  static std::array<std::atomic<unsigned>, 4093> counters;
  return counters[reinterpret_cast<uintptr_t>(tag) % counters.size()];
}

template <typename Function>
Function* original(Function& /*wrapper*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

#pragma GCC visibility push(default)

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const start = original(grpc_call_start_batch, __func__);
  counter_of(tag).fetch_add(1, std::memory_order_release);
  return start(call, ops, nops, tag, reserved);
}

grpc_call_error grpc_server_request_registered_call(grpc_server* server, void* registered_method,
                                                    grpc_call** call, gpr_timespec* deadline,
                                                    grpc_metadata_array* request_metadata,
                                                    grpc_byte_buffer** optional_payload,
                                                    grpc_completion_queue* cq_bound_to_call,
                                                    grpc_completion_queue* cq_for_notification,
                                                    void* tag_new) {
  static auto* const request = original(grpc_server_request_registered_call, __func__);
  counter_of(tag_new).fetch_add(1, std::memory_order_release);
  return request(server, registered_method, call, deadline, request_metadata, optional_payload,
                 cq_bound_to_call, cq_for_notification, tag_new);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const next = original(grpc_completion_queue_next, __func__);
  const grpc_event event = next(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) counter_of(event.tag).fetch_add(1, std::memory_order_acquire);
  return event;
}

#pragma GCC visibility pop
