#include "python/native/membership.h"

#include "python/native/errors.h"
#include "python/native/interceptor.h"
#include "runtime/include/hvd.h"

namespace hvd::python {
namespace {

PyObject* membership(PyObject* /*module*/, PyObject* /*unused*/) {
  hvd_membership m = HVD_MEMBERSHIP_INIT;
  if (const hvd_status status = hvd_get_membership(&m); status != HVD_OK) {
    return raise_status(status);
  }
  return Py_BuildValue("KKNNI", static_cast<unsigned long long>(m.generation),
                       static_cast<unsigned long long>(m.commit), PyBool_FromLong(m.is_elastic),
                       PyBool_FromLong(m.synchronise), m.changes);
}

PyObject* prepare_to_rejoin(PyObject* /*module*/, PyObject* args) {
  unsigned long long commit = 0;
  int intact = 0;
  if (PyArg_ParseTuple(args, "Kp", &commit, &intact) == 0) return nullptr;
  return none_or_raise(without_gil([&] { return hvd_prepare_to_rejoin(commit, intact); }));
}

PyObject* fail_job(PyObject* /*module*/, PyObject* args) {
  const char* reason = nullptr;
  if (PyArg_ParseTuple(args, "y", &reason) == 0) return nullptr;
  return none_or_raise(without_gil([reason] { return hvd_fail_job(reason); }));
}

PyMethodDef functions[] = {{"membership", membership, METH_NOARGS},
                           {"prepare_to_rejoin", prepare_to_rejoin, METH_VARARGS},
                           {"fail_job", fail_job, METH_VARARGS},
                           {"set_interceptor", set_interceptor, METH_O},
                           {}};

}  // namespace

bool add_membership_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace hvd::python
