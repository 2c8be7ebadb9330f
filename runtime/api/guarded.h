// No exception crosses the C API.
#pragma once

#include <exception>
#include <type_traits>

#include "common/error.h"
#include "runtime/api/thread_state.h"
#include "runtime/include/hvd.h"

namespace hvd {

inline hvd_status status_of(const Error& error) {
  // clang-format off
  switch (error.kind()) {
    case ErrorKind::invalid_argument: return HVD_INVALID_ARGUMENT;
    case ErrorKind::not_initialized: return HVD_NOT_INITIALIZED;
    case ErrorKind::mismatch: return HVD_MISMATCH;
    case ErrorKind::aborted: return HVD_ABORTED;
    case ErrorKind::interrupted: return HVD_INTERRUPTED;
    case ErrorKind::dismissed: return HVD_DISMISSED;
    default: return HVD_SYSTEM_ERROR;
  }
  // clang-format on
}

inline hvd_status report(const Error& error) {
  ThreadState::current().last_error = error.what();
  return status_of(error);
}

// Runs `body`, which returns a status or nothing. There is no catch-all: a thread's cancellation,
// which is how Python ends daemon threads, must be let through.
template <typename Body>
hvd_status guarded(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return HVD_OK;
    } else {
      return body();
    }
  } catch (const Error& error) {
    return report(error);
  } catch (const std::exception& error) {
    return report({ErrorKind::system, error.what()});
  }
}

}  // namespace hvd
