#include "python/native/shared_memory.h"

#include "python/native/errors.h"

namespace hvd::python {
namespace {

void free_block(PyObject* owner) {
  hvd_free_shared(PyCapsule_GetPointer(owner, nullptr));
}

}  // namespace

PyObject* make_shared_memory(PyObject* /*module*/, PyObject* size) {
  const size_t bytes = PyLong_AsSize_t(size);
  if (PyErr_Occurred() != nullptr) return nullptr;
  void* memory = nullptr;
  if (const hvd_status status = hvd_alloc_shared(bytes, &memory); status != HVD_OK) {
    return raise_status(status);
  }
  PyObject* const owner = PyCapsule_New(memory, nullptr, free_block);
  if (owner == nullptr) {
    hvd_free_shared(memory);
    return nullptr;
  }
  return Py_BuildValue("NN", owner, PyLong_FromVoidPtr(memory));
}

}  // namespace hvd::python
