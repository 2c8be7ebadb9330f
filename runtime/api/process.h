// The one runtime of this process, which the C API works on.
#pragma once

#include <memory>

#include "runtime/api/overlap.h"
#include "runtime/api/runtime.h"
#include "runtime/include/hvd.h"

namespace hvd::process {

void init(const hvd_init_options& options);
void shutdown();
// For the next init.
void prepare_to_rejoin(frames::Holding holding);

bool is_initialized();
// These throw unless it is.
hvd_topology topology();
hvd_membership membership();
std::shared_ptr<Runtime> runtime();
// Null where runtime() would throw.
std::shared_ptr<Runtime> runtime_if_any();

BuffersInUse& buffers_in_use();

// Changes, and is never 0, when runtime() stops giving the one that it gave.
uint64_t epoch();

// Changes in a forked child, whose inherited operations have no threads behind them.
unsigned fork_count();

}  // namespace hvd::process
