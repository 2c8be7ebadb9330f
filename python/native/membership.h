// The functions of horovod._native for elastic jobs.
#pragma once

#include <Python.h>

namespace hvd::python {

// False leaves an exception set.
bool add_membership_functions(PyObject* module);

}  // namespace hvd::python
