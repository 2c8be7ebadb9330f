// The subcommands of a cluster's administrator.
#pragma once

#include "cli/subcommand.h"

namespace hvd {

Subcommand agent_subcommand();
Subcommand credentials_subcommand();

}  // namespace hvd
