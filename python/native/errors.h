// Turns the runtime's statuses into Python exceptions.
#pragma once

#include <Python.h>

#include "runtime/include/hvd.h"

namespace hvd::python {

// Looks up the classes of horovod.common.exceptions. False leaves an exception set.
bool import_exceptions();

// Sets the exception for a call of this thread that has just failed, and returns null.
PyObject* raise_status(hvd_status status);
PyObject* raise_error(hvd_status status, const char* message);

// Returns None for HVD_OK, and raises otherwise.
PyObject* none_or_raise(hvd_status status);

// Calls `call` without the GIL. This is no RAII guard because retaking the GIL ends a daemon thread
// during interpreter shutdown by unwinding it, which a destructor would turn into an abort.
template <typename Call>
hvd_status without_gil(const Call& call) {
  PyThreadState* const thread = PyEval_SaveThread();
  const hvd_status status = call();
  PyEval_RestoreThread(thread);
  return status;
}

// Calls `wait(seconds)` until it is no longer pending, or until a signal handler has raised.
template <typename Wait>
hvd_status wait_in_slices(const Wait& wait) {
  // Python runs signal handlers only between waits, so this bounds the delay of Ctrl-C.
  constexpr double kSliceSeconds = 0.1;
  for (;;) {
    const hvd_status status = without_gil([&] { return wait(kSliceSeconds); });
    if (status != HVD_PENDING) return status;
    if (PyErr_CheckSignals() != 0) return HVD_INTERRUPTED;
  }
}

}  // namespace hvd::python
