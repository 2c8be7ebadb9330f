#include "python/native/errors.h"

#include "python/native/lost_results.h"

namespace hvd::python {
namespace {

PyObject* internal_error = nullptr;
PyObject* mismatch_error = nullptr;
PyObject* dismissal = nullptr;

PyObject* exception_for(hvd_status status) {
  switch (status) {
    case HVD_INVALID_ARGUMENT:
      return PyExc_ValueError;
    case HVD_MISMATCH:
      return mismatch_error;
    case HVD_DISMISSED:
      return dismissal;
    default:
      return internal_error;
  }
}

}  // namespace

bool import_exceptions() {
  PyObject* const module = PyImport_ImportModule("horovod.common.exceptions");
  if (module == nullptr) return false;
  internal_error = PyObject_GetAttrString(module, "HorovodInternalError");
  if (internal_error != nullptr) {
    mismatch_error = PyObject_GetAttrString(module, "HorovodMismatchError");
  }
  if (mismatch_error != nullptr) dismissal = PyObject_GetAttrString(module, "WorkerDismissed");
  Py_DECREF(module);
  return dismissal != nullptr;
}

PyObject* raise_status(hvd_status status) {
  // The signal handler that interrupted the call has set its own exception.
  if (status == HVD_INTERRUPTED && PyErr_Occurred() != nullptr) return nullptr;
  return raise_error(status, hvd_last_error());
}

PyObject* raise_error(hvd_status status, const char* message) {
  note_failure(status, message);
  // Formatting replaces bytes that are not UTF-8, as a path in the message may hold.
  return PyErr_Format(exception_for(status), "%s", message);
}

PyObject* none_or_raise(hvd_status status) {
  return status == HVD_OK ? Py_BuildValue("") : raise_status(status);
}

}  // namespace hvd::python
