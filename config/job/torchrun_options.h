// torchrun's options, and the PET_* variables that stand for them.
#pragma once

#include "config/job/invocation.h"
#include "config/options/option.h"

namespace hvd {

Options torchrun_options(Invocation& invocation);

}  // namespace hvd
