#pragma once

#include <stdexcept>
#include <string>

#include "runtime/include/hvd.h"

namespace hvd::xla {

// An error on its way to XLA.
struct Failure : std::runtime_error {
  Failure(hvd_status cause, const std::string& message) : runtime_error(message), status(cause) {}
  hvd_status status;
};

// Throws the runtime's latest error on this thread, unless `status` is HVD_OK.
inline void check(hvd_status status) {
  if (status != HVD_OK) throw Failure(status, hvd_last_error());
}

}  // namespace hvd::xla
