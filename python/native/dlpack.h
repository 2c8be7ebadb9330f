// Reads a framework's tensors through DLPack's C exchange API, without running Python code.
#pragma once

#include <Python.h>

#include <optional>

#include "runtime/include/hvd.h"

namespace hvd::python {

struct ExchangeApi;

// The table in a tensor type's `__dlpack_c_exchange_api__`, which lasts as long as the process.
// Null if that is anything but a table that can be used here.
const ExchangeApi* find_exchange_api(PyObject* attribute);

// The tensor as both input and output, if it is row-major, on the CPU and of a real dtype. Its
// shape is the framework's own, so it is valid only until Python code runs. Sets no exception.
std::optional<hvd_tensor> read_plain_tensor(const ExchangeApi& api, PyObject* tensor);

}  // namespace hvd::python
