#pragma once

#include <span>

#include "runtime/base/cancel_check.h"
#include "runtime/engine/execution/device.h"

namespace hvd::gpu {

// Collective: runs GPU operations on the CPU, by way of pinned memory, and returns when the results
// are back on their devices. `checkpoint` is called while the inputs are not ready.
void run_through_host(HostCollectives& set, std::span<const OperationPtr> operations,
                      const CancelCheck& check_cancel);

}  // namespace hvd::gpu
