// Lets a Python function intercept operations, also those that native code submits.
#pragma once

#include <Python.h>

namespace hvd::python {

// See set_interceptor in _native.pyi.
PyObject* set_interceptor(PyObject* module, PyObject* function);

}  // namespace hvd::python
