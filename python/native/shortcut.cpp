#include "python/native/shortcut.h"

#include <memory>
#include <tuple>
#include <vector>

#include "python/native/dlpack.h"
#include "python/native/errors.h"
#include "python/native/operation.h"

namespace hvd::python {
namespace {

// Py_DecRef rather than the macro, which a deleter cannot be.
using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DecRef(object); })>;

struct Framework {
  const ExchangeApi* api = nullptr;
  PyObject* types = nullptr;
  PyObject* is_special = nullptr;
  PyObject* allocate_like = nullptr;
  Reference keeper;  // Holds those three.

  // May run Python code. False may leave an exception set.
  [[nodiscard]] bool accepts(PyObject* tensor) const {
    if (PySequence_Contains(types, reinterpret_cast<PyObject*>(Py_TYPE(tensor))) != 1) return false;
    return Reference(PyObject_CallFunctionObjArgs(is_special, tensor, nullptr)).get() == Py_False;
  }
};

// The tuple of tensors for the results. Null if a tensor needs the general path, or on an error.
Reference prepare_outputs(const Framework& framework, PyObject* inputs, bool in_place) {
  const Py_ssize_t count = PyTuple_Size(inputs);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!framework.accepts(PyTuple_GetItem(inputs, i))) return nullptr;
  }
  if (in_place) return Reference(PySequence_Tuple(inputs));
  Reference outputs(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count && outputs; ++i) {
    PyObject* const input = PyTuple_GetItem(inputs, i);
    if (!read_plain_tensor(*framework.api, input)) return nullptr;
    PyObject* const output = PyObject_CallFunctionObjArgs(framework.allocate_like, input, nullptr);
    if (output == nullptr) return nullptr;
    PyTuple_SetItem(outputs.get(), i, output);
  }
  return outputs;
}

bool read_tensors(const ExchangeApi& api, PyObject* inputs, PyObject* outputs,
                  std::vector<hvd_tensor>& tensors) {
  const Py_ssize_t count = PyTuple_Size(inputs);
  tensors.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    std::optional<hvd_tensor> tensor = read_plain_tensor(api, PyTuple_GetItem(inputs, i));
    const std::optional<hvd_tensor> result =
        outputs == inputs ? tensor : read_plain_tensor(api, PyTuple_GetItem(outputs, i));
    if (!tensor || !result) return false;
    tensor->output = result->output;
    tensors.push_back(*tensor);
  }
  return true;
}

PyObject* try_allreduce(PyObject* capsule, PyObject* args) {
  const auto& framework = *static_cast<const Framework*>(PyCapsule_GetPointer(capsule, nullptr));
  PyObject* sequence = nullptr;
  PyObject* how = nullptr;
  int in_place = 0;
  hvd_options options = HVD_OPTIONS_INIT;
  if (PyArg_UnpackTuple(args, "allreduce", 2, 2, &sequence, &how) == 0 ||
      PyArg_ParseTuple(how, "pziIidd:allreduce", &in_place, &options.name, &options.process_set,
                       &options.flags, &options.reduce_op, &options.prescale,
                       &options.postscale) == 0) {
    return nullptr;
  }
  reap_dropped_operations();
  const Reference inputs(PySequence_Tuple(sequence));
  const Reference outputs =
      inputs ? prepare_outputs(framework, inputs.get(), in_place != 0) : nullptr;
  const Reference owner(outputs ? PyTuple_Pack(2, inputs.get(), outputs.get()) : nullptr);

  // No Python code runs from here to the submission, so the shapes stay where they are.
  std::vector<hvd_tensor> tensors;
  if (!owner || !read_tensors(*framework.api, inputs.get(), outputs.get(), tensors)) {
    return PyErr_Occurred() != nullptr ? nullptr : Py_BuildValue("");
  }
  hvd_op* op = nullptr;
  const hvd_status status = hvd_allreduce(tensors.data(), tensors.size(), &options, &op);
  if (status != HVD_OK) return raise_status(status);
  const Reference operation(wrap_operation(op, owner.get()));
  return operation ? PyTuple_Pack(2, operation.get(), outputs.get()) : nullptr;
}

void delete_framework(PyObject* capsule) {
  delete static_cast<Framework*>(PyCapsule_GetPointer(capsule, nullptr));
}

}  // namespace

PyObject* make_allreduce_shortcut(PyObject* /*module*/, PyObject* args) {
  auto framework = std::make_unique<Framework>();
  PyObject* attribute = nullptr;
  if (PyArg_UnpackTuple(args, "allreduce_shortcut", 4, 4, &attribute, &framework->types,
                        &framework->is_special, &framework->allocate_like) == 0) {
    return nullptr;
  }
  framework->api = find_exchange_api(attribute);
  if (framework->api == nullptr) return Py_BuildValue("");
  framework->keeper.reset(PySequence_Tuple(args));
  const Reference capsule(PyCapsule_New(framework.get(), nullptr, delete_framework));
  if (!capsule) return nullptr;
  std::ignore = framework.release();
  static PyMethodDef definition = {"try_allreduce", try_allreduce, METH_VARARGS};
  return PyCFunction_New(&definition, capsule.get());
}

}  // namespace hvd::python
