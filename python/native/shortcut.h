// Submits an allreduce straight from a framework's tensors. Describing each in Python takes longer
// than reducing it, if it is small.
#pragma once

#include <Python.h>

namespace hvd::python {

// horovod._native.allreduce_shortcut.
PyObject* make_allreduce_shortcut(PyObject* module, PyObject* args);

}  // namespace hvd::python
