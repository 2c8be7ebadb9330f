// The runtime's side of hvd_set_interceptor: it shows operations, and copies their results.
#pragma once

#include <atomic>
#include <cstddef>

#include "runtime/engine/operation.h"
#include "runtime/include/hvd.h"

namespace hvd::interception {

inline std::atomic<bool> is_on = false;

void set(hvd_interceptor interceptor, void* context);

// Shows `op`, of the global set, to the interceptor, and throws if that refuses it. If it supplies
// the result, `op` has ended. Returns where to record the result, or null.
std::byte* intercept(Operation& op);
// The same for any other set, which need not exist. The interceptor can only refuse.
void intercept_in_set(OpKind kind, const hvd_options& options);

// Copies the result of an operation that has been issued. It waits for one still on the GPU.
void record(Operation& op, std::byte* destination);

}  // namespace hvd::interception
