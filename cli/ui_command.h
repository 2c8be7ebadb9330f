#pragma once

#include "cli/subcommand.h"

namespace hvd {

Subcommand ui_subcommand();

}  // namespace hvd
