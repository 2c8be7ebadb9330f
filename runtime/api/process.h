// The one runtime of this process, which the C API works on.
#pragma once

#include <memory>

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

// Changes in a forked child, whose inherited operations have no threads behind them.
unsigned fork_count();

}  // namespace hvd::process
