#include "python/native/interceptor.h"

#include <string>

#include "python/native/errors.h"
#include "runtime/include/hvd.h"

namespace hvd::python {
namespace {

PyObject* interceptor = nullptr;  // The GIL guards it.

void* address(unsigned long long number) {
  return reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr)
}

hvd_status ask(PyObject* function, hvd_interception& call) {
  thread_local std::string error;
  PyObject* const answer = PyObject_CallFunction(
      function, "NNiL", PyBytes_FromString(call.name),
      PyBytes_FromStringAndSize(call.signature, static_cast<Py_ssize_t>(call.signature_bytes)),
      call.process_set, static_cast<long long>(call.result_bytes));
  int status = HVD_ABORTED;
  unsigned long long replay = 0;
  unsigned long long record = 0;
  const char* message = nullptr;
  if (answer != nullptr &&
      PyArg_ParseTuple(answer, "KKiy", &replay, &record, &status, &message) != 0) {
    error = message;
    call.error = error.c_str();
    call.replay = address(replay);
    call.record = address(record);
  } else {
    PyErr_WriteUnraisable(function);
  }
  Py_XDECREF(answer);
  return static_cast<hvd_status>(status);
}

hvd_status intercept(void* /*context*/, hvd_interception* call) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* const function = interceptor;
  Py_XINCREF(function);
  const hvd_status status = function != nullptr ? ask(function, *call) : HVD_OK;
  Py_XDECREF(function);
  PyGILState_Release(gil);
  return status;
}

}  // namespace

PyObject* set_interceptor(PyObject* /*module*/, PyObject* function) {
  PyObject* const old = interceptor;
  interceptor = function == Py_None ? nullptr : function;
  Py_XINCREF(interceptor);
  Py_XDECREF(old);
  return none_or_raise(hvd_set_interceptor(interceptor != nullptr ? intercept : nullptr, nullptr));
}

}  // namespace hvd::python
