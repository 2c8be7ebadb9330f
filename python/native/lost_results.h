// Keeps a script from using results that a failed GPU operation has spoilt.
//
// The script may be blocked in CUDA, far from any call of ours, and would wake up to garbage. So
// the failure is raised in its main thread before the next line, as a signal handler's would be.
#pragma once

#include <Python.h>

#include "runtime/include/hvd.h"

namespace hvd::python {

// For hvd_init_options.results_lost.
void raise_in_main_thread(void* context, hvd_status status, const char* reason);
// A new generation starts, in which the script has heard of no failure.
void forget_failures();
// The script has been given this error, and need not be interrupted for the same failure.
void note_failure(hvd_status status, const char* message);

PyObject* acknowledge_failure(PyObject* module, PyObject* unused);
PyObject* check_results(PyObject* module, PyObject* unused);

}  // namespace hvd::python
