#include "python/native/dlpack.h"

#include <cstdint>

namespace hvd::python {
namespace {

// The layouts that DLPack fixes for its major version 1, as far as they are used here.
constexpr uint32_t kDlpackMajor = 1;
constexpr const char* kCapsuleName = "dlpack_exchange_api";
constexpr int32_t kCpu = 1;
enum TypeCode : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

struct View {
  char* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

constexpr int kOtherDtype = -1;

// Complex types are left out, because a view does not say whether it stands for the conjugate.
int dtype_of(const View& view) {
  const auto by_width = [&](int w8, int w16, int w32, int w64) {
    if (view.bits == 8) return w8;
    if (view.bits == 16) return w16;
    if (view.bits == 32) return w32;
    return view.bits == 64 ? w64 : kOtherDtype;
  };
  switch (view.lanes == 1 ? view.code : UINT8_MAX) {
    case kFloat:
      return by_width(kOtherDtype, HVD_FLOAT16, HVD_FLOAT32, HVD_FLOAT64);
    case kBfloat:
      return view.bits == 16 ? HVD_BFLOAT16 : kOtherDtype;
    case kInt:
      return by_width(HVD_INT8, HVD_INT16, HVD_INT32, HVD_INT64);
    case kUint:
      return by_width(HVD_UINT8, HVD_UINT16, HVD_UINT32, HVD_UINT64);
    case kBool:
      return view.bits == 8 ? HVD_BOOL : kOtherDtype;
    default:
      return kOtherDtype;
  }
}

bool is_row_major(const View& view) {
  int64_t expected = 1;
  for (int32_t i = view.ndim - 1; i >= 0 && view.strides != nullptr; --i) {
    if (view.shape[i] != 1 && view.strides[i] != expected) return false;
    expected *= view.shape[i];
  }
  return true;
}

}  // namespace

struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;
  void (*unused[3])();
  int (*view)(void* tensor, View* out);  // Optional. A failure leaves an exception set.
};

const ExchangeApi* find_exchange_api(PyObject* attribute) {
  if (PyCapsule_IsValid(attribute, kCapsuleName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(attribute, kCapsuleName));
  while (api != nullptr && api->major != kDlpackMajor) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

std::optional<hvd_tensor> read_plain_tensor(const ExchangeApi& api, PyObject* tensor) {
  View view{};
  if (api.view(tensor, &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const int dtype = dtype_of(view);
  if (view.device_type != kCpu || dtype == kOtherDtype || !is_row_major(view)) return std::nullopt;
  hvd_tensor plain = HVD_TENSOR_INIT;
  plain.input = plain.output = view.data + view.byte_offset;
  plain.shape = view.shape;
  plain.ndim = view.ndim;
  plain.dtype = dtype;
  return plain;
}

}  // namespace hvd::python
