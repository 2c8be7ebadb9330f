// horovod._native.Operation: a submitted collective, and the Python objects that own its buffers.
#pragma once

#include <Python.h>

#include "runtime/include/hvd.h"

namespace hvd::python {

// False leaves an exception set.
bool add_operation_type(PyObject* module);

// Takes over `op`, and keeps `owner` alive for as long as the runtime may touch its buffers, even
// if the returned object is dropped first.
PyObject* wrap_operation(hvd_op* op, PyObject* owner);

// Lets go of the buffers of dropped operations that have ended since.
void reap_dropped_operations();

}  // namespace hvd::python
