// Memory that the ranks of a host reduce without copies, owned by a Python object.
#pragma once

#include <Python.h>

namespace hvd::python {

// horovod._native.shared_memory.
PyObject* make_shared_memory(PyObject* module, PyObject* size);

}  // namespace hvd::python
