// `hvdrun trace`.
#pragma once

#include "cli/subcommand.h"

namespace hvd {

Subcommand trace_subcommand();

}  // namespace hvd
