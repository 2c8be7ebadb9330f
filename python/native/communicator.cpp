#include "python/native/communicator.h"

#include <cstring>
#include <vector>

#include "python/native/errors.h"
#include "python/native/operation.h"
#include "python/native/request.h"
#include "python/submit.h"

namespace hvd::python {
namespace {

// It is freed only by free(), since the peers of a root see that as its departure.
struct Communicator {
  PyObject base;
  hvd_comm* comm;
};

// What the runtime's callbacks need. They run on the thread that makes a communicator.
struct Formation {
  PyObject* is_late = nullptr;
  PyObject* allgather = nullptr;
  size_t size = 0;
};

PyTypeObject* communicator_type = nullptr;
thread_local Formation formation;

// The fields of the tuples that describe tensors.
enum Field { kInput, kOutput, kCapacity, kShape, kDtype };

bool failed() {
  return PyErr_Occurred() != nullptr;
}

// Returns null with an exception set after free().
hvd_comm* comm_of(PyObject* object) {
  hvd_comm* const comm = reinterpret_cast<Communicator*>(object)->comm;
  if (comm == nullptr) PyErr_SetString(PyExc_ValueError, "the communicator has been freed");
  return comm;
}

int is_interrupted(void* /*context*/) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  bool stops = failed();
  if (!stops && formation.is_late != nullptr) {
    PyObject* const late =
        PyErr_CheckSignals() == 0 ? PyObject_CallObject(formation.is_late, nullptr) : nullptr;
    stops = late != Py_False;
    Py_XDECREF(late);
  }
  PyGILState_Release(gil);
  return stops ? 1 : 0;
}

// A failure leaves its exception set.
int call_allgather(void* /*context*/, const void* mine, size_t bytes, void* all) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* const joined = failed() ? nullptr
                                    : PyObject_CallFunction(formation.allgather, "y#", mine,
                                                            static_cast<Py_ssize_t>(bytes));
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (joined != nullptr && PyBytes_AsStringAndSize(joined, &data, &size) == 0) {
    if (static_cast<size_t>(size) == bytes * formation.size) {
      std::memcpy(all, data, size);
    } else {
      PyErr_SetString(PyExc_ValueError, "the ranks do not all have the same release of hvdrun");
    }
  }
  Py_XDECREF(joined);
  const bool raised = failed();
  PyGILState_Release(gil);
  return raised ? 1 : 0;
}

template <typename Make>
PyObject* form(const Formation& how, const Make& make) {
  hvd_comm* comm = nullptr;
  formation = how;
  const hvd_status status = without_gil([&] { return make(&comm); });
  formation = {};
  if (status != HVD_OK) return failed() ? nullptr : raise_communicator_error(status);
  PyObject* const object = failed() ? nullptr : PyType_GenericAlloc(communicator_type, 0);
  if (object == nullptr) {
    hvd_comm_free(comm);
  } else {
    reinterpret_cast<Communicator*>(object)->comm = comm;
  }
  return object;
}

PyObject* init_communicator(PyObject* /*module*/, PyObject* args) {
  hvd_init_options options = HVD_INIT_OPTIONS_INIT;
  Formation how;
  const char* name = nullptr;
  if (PyArg_ParseTuple(args, "iiOsOp", &options.rank, &options.size, &how.allgather, &name,
                       &how.is_late, &options.caller_watches_for_stalls) == 0) {
    return nullptr;
  }
  how.size = options.size;
  options.interrupted = is_interrupted;
  options.allgather = call_allgather;
  return form(how, [&](hvd_comm** comm) { return hvd_comm_init(&options, name, comm); });
}

// The readers below leave an exception set on failure, so one check serves many.
template <typename Integer>
int32_t append_integers(PyObject* tuple, std::vector<Integer>& values) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t i = 0; i < count; ++i) {
    values.push_back(static_cast<Integer>(PyLong_AsLongLong(PyTuple_GetItem(tuple, i))));
  }
  return static_cast<int32_t>(count);
}

bool read_tensors(PyObject* list, std::vector<hvd_tensor>& tensors, std::vector<int64_t>& extents) {
  const Py_ssize_t count = PyList_Size(list);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* const fields = PyList_GetItem(list, i);
    if (PyTuple_GetItem(fields, kDtype) == nullptr) return false;
    hvd_tensor tensor = HVD_TENSOR_INIT;
    tensor.input = PyLong_AsVoidPtr(PyTuple_GetItem(fields, kInput));
    tensor.output = PyLong_AsVoidPtr(PyTuple_GetItem(fields, kOutput));
    tensor.output_capacity = PyLong_AsSize_t(PyTuple_GetItem(fields, kCapacity));
    tensor.ndim = append_integers(PyTuple_GetItem(fields, kShape), extents);
    tensor.dtype = static_cast<int32_t>(PyLong_AsLong(PyTuple_GetItem(fields, kDtype)));
    tensors.push_back(tensor);
  }
  if (failed()) return false;
  const int64_t* shape = extents.data();
  for (hvd_tensor& tensor : tensors) {
    tensor.shape = shape;
    shape += tensor.ndim;
  }
  return true;
}

PyObject* create(PyObject* object, PyObject* args) {
  PyObject* members = nullptr;
  const char* name = nullptr;
  Formation how;
  hvd_comm* const parent = comm_of(object);
  if (parent == nullptr || PyArg_ParseTuple(args, "OsO", &members, &name, &how.is_late) == 0) {
    return nullptr;
  }
  std::vector<int32_t> ranks;
  append_integers(members, ranks);
  if (failed()) return nullptr;
  return form(how, [&](hvd_comm** comm) {
    return hvd_comm_create(parent, ranks.data(), ranks.size(), name, comm);
  });
}

PyObject* submit(PyObject* object, PyObject* args) {
  hvd_options options = HVD_OPTIONS_INIT;
  int kind = 0;
  PyObject* list = nullptr;
  unsigned long long key = 0;
  long long tag = 0;
  PyObject* splits = Py_None;
  if (PyArg_ParseTuple(args, "iOK|iiLO:submit", &kind, &list, &key, &options.reduce_op,
                       &options.peer, &tag, &splits) == 0) {
    return nullptr;
  }
  options.root_rank = options.peer;
  options.tag = tag;
  if (key == 0) {
    options.flags = HVD_FLAG_WAIT_FOLLOWS;
  } else {
    make_watchable(key, options);
  }
  std::vector<int64_t> rows;
  if (splits != Py_None) {
    options.split_count = append_integers(splits, rows);
    options.splits = rows.data();
  }
  std::vector<hvd_tensor> tensors;
  std::vector<int64_t> extents;
  if (!read_tensors(list, tensors, extents)) return nullptr;
  reap_dropped_operations();
  // The GIL is held from here to the submission, so no other thread frees the communicator.
  options.comm = comm_of(object);
  if (options.comm == nullptr) return nullptr;
  hvd_op* op = nullptr;
  const hvd_status status = submit_kind(kind, tensors, options, &op);
  return status == HVD_OK ? wrap_request(op, list, key) : raise_communicator_error(status);
}

PyObject* abort_all(PyObject* object, PyObject* args) {
  const char* reason = nullptr;
  hvd_comm* const comm = comm_of(object);
  if (comm == nullptr || PyArg_ParseTuple(args, "s", &reason) == 0) return nullptr;
  const hvd_status status = without_gil([&] { return hvd_comm_abort(comm, reason); });
  return status == HVD_OK ? Py_BuildValue("") : raise_communicator_error(status);
}

PyObject* free_communicator(PyObject* object, PyObject* /*unused*/) {
  hvd_comm*& comm = reinterpret_cast<Communicator*>(object)->comm;
  if (hvd_comm* const freed = comm; freed != nullptr) {
    comm = nullptr;
    without_gil([freed] {
      hvd_comm_free(freed);
      return HVD_OK;
    });
  }
  return failed() ? nullptr : Py_BuildValue("");
}

PyObject* refuse_construction(PyTypeObject* /*type*/, PyObject* /*args*/, PyObject* /*keywords*/) {
  PyErr_SetString(PyExc_TypeError, "communicators come from init_communicator()");
  return nullptr;
}

}  // namespace

bool add_communicator_type(PyObject* module) {
  static PyMethodDef functions[] = {{"init_communicator", init_communicator, METH_VARARGS}, {}};
  static PyMethodDef methods[] = {{"create", create, METH_VARARGS},
                                  {"submit", submit, METH_VARARGS},
                                  {"abort", abort_all, METH_VARARGS},
                                  {"free", free_communicator, METH_NOARGS},
                                  {}};
  static PyType_Slot slots[] = {
      {Py_tp_new, reinterpret_cast<void*>(refuse_construction)}, {Py_tp_methods, methods}, {}};
  static PyType_Spec spec = {"horovod._native.Communicator", sizeof(Communicator), 0,
                             Py_TPFLAGS_DEFAULT, slots};
  PyObject* const type = PyType_FromSpec(&spec);
  communicator_type = reinterpret_cast<PyTypeObject*>(type);
  return type != nullptr && PyObject_SetAttrString(module, "Communicator", type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0 && add_request_type(module);
}

}  // namespace hvd::python
