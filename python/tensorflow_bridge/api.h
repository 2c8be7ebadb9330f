// The part of TensorFlow's C API for ops and kernels that we use. It is declared here and found by
// name in the running process, so that one binary serves every release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "common/text.h"
#include "runtime/include/hvd.h"

struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;

namespace hvd::tf {

// Values of TF_Code, each of which has a class in tf.errors.
enum class Code : int {
  ok = 0,
  unknown = 2,
  invalid_argument = 3,
  failed_precondition = 9,
  aborted = 10,
  internal = 13,
};

using DataType = int;
inline constexpr DataType kUint8 = 4;

struct StringView {
  const char* data;
  size_t length;
};

struct AllocatorAttributes {
  size_t struct_size = offsetof(AllocatorAttributes, on_host) + 1;
  unsigned char on_host = 0;
};

// What an asynchronous kernel's opaque argument points to, if Api::asynchronous.
using Done = std::function<void()>;

using Create = void* (*)(TF_OpKernelConstruction*);
using Compute = void (*)(void*, TF_OpKernelContext*);
using ComputeAsync = void (*)(void*, TF_OpKernelContext*, Done*);
using Destroy = void (*)(void*);
using InferShapes = void (*)(TF_ShapeInferenceContext*, TF_Status*);

// X(name without "TF_", result, parameters...)
#define HVD_TF_FUNCTIONS(X)                                                                        \
  X(NewStatus, TF_Status*, void)                                                                   \
  X(DeleteStatus, void, TF_Status*)                                                                \
  X(SetStatus, void, TF_Status*, Code, const char*)                                                \
  X(GetCode, Code, const TF_Status*)                                                               \
  X(Message, const char*, const TF_Status*)                                                        \
  X(DeleteTensor, void, TF_Tensor*)                                                                \
  X(TensorType, DataType, const TF_Tensor*)                                                        \
  X(NumDims, int, const TF_Tensor*)                                                                \
  X(Dim, int64_t, const TF_Tensor*, int)                                                           \
  X(TensorByteSize, size_t, const TF_Tensor*)                                                      \
  X(TensorData, void*, const TF_Tensor*)                                                           \
  X(NewOpDefinitionBuilder, TF_OpDefinitionBuilder*, const char*)                                  \
  X(OpDefinitionBuilderAddInput, void, TF_OpDefinitionBuilder*, const char*)                       \
  X(OpDefinitionBuilderAddOutput, void, TF_OpDefinitionBuilder*, const char*)                      \
  X(OpDefinitionBuilderAddAttr, void, TF_OpDefinitionBuilder*, const char*)                        \
  X(OpDefinitionBuilderSetIsStateful, void, TF_OpDefinitionBuilder*, bool)                         \
  X(OpDefinitionBuilderSetShapeInferenceFunction, void, TF_OpDefinitionBuilder*, InferShapes)      \
  X(ShapeInferenceContextSetUnknownShape, void, TF_ShapeInferenceContext*, TF_Status*)             \
  X(RegisterOpDefinition, void, TF_OpDefinitionBuilder*, TF_Status*)                               \
  X(NewKernelBuilder, TF_KernelBuilder*, const char*, const char*, Create, Compute, Destroy)       \
  X(KernelBuilder_HostMemory, void, TF_KernelBuilder*, const char*)                                \
  X(RegisterKernelBuilder, void, const char*, TF_KernelBuilder*, TF_Status*)                       \
  X(OpKernelConstruction_GetName, StringView, TF_OpKernelConstruction*)                            \
  X(OpKernelConstruction_HasAttr, bool, TF_OpKernelConstruction*, const char*, TF_Status*)         \
  X(OpKernelConstruction_GetAttrInt32, void, TF_OpKernelConstruction*, const char*, int32_t*,      \
    TF_Status*)                                                                                    \
  X(OpKernelConstruction_GetAttrSize, void, TF_OpKernelConstruction*, const char*, int32_t*,       \
    int32_t*, TF_Status*)                                                                          \
  X(OpKernelConstruction_GetAttrInt32List, void, TF_OpKernelConstruction*, const char*, int32_t*,  \
    int, TF_Status*)                                                                               \
  X(OpKernelConstruction_GetAttrFloat, void, TF_OpKernelConstruction*, const char*, float*,        \
    TF_Status*)                                                                                    \
  X(OpKernelConstruction_GetAttrBool, void, TF_OpKernelConstruction*, const char*, unsigned char*, \
    TF_Status*)                                                                                    \
  X(OpKernelConstruction_Failure, void, TF_OpKernelConstruction*, TF_Status*)                      \
  X(OpKernelContext_Failure, void, TF_OpKernelContext*, TF_Status*)                                \
  X(NumInputs, int, TF_OpKernelContext*)                                                           \
  X(GetInput, void, TF_OpKernelContext*, int, TF_Tensor**, TF_Status*)                             \
  X(SetOutput, void, TF_OpKernelContext*, int, const TF_Tensor*, TF_Status*)                       \
  X(ForwardInputOrAllocateOutput, TF_Tensor*, TF_OpKernelContext*, const int*, int, int,           \
    const int64_t*, int, int*, TF_Status*)                                                         \
  X(AllocateTemp, TF_Tensor*, TF_OpKernelContext*, DataType, const int64_t*, int,                  \
    AllocatorAttributes*, TF_Status*)

struct Api {
#define HVD_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  HVD_TF_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
  // Old releases lack these two.
  TF_KernelBuilder* (*NewAsyncKernelBuilder)(const char*, const char*, Create, ComputeAsync,
                                             Destroy) = nullptr;
  void (*KernelBuilder_Label)(TF_KernelBuilder*, const char*) = nullptr;

  // Whether a kernel may return before its collective has ended.
  bool asynchronous = false;
};

// Throws unless the process has loaded a TensorFlow that has all the functions.
const Api& api();

// An error on its way to a class of tf.errors.
class Failure : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Failure(Code code, const Parts&... parts)
      : std::runtime_error(cat(parts...)), code_(code) {}
  [[nodiscard]] Code code() const { return code_; }

 private:
  Code code_;
};

// Throws the runtime's latest error on this thread, unless `status` is HVD_OK.
void check(hvd_status status);

class Status {
 public:
  Status() : status_(api().NewStatus(), api().DeleteStatus) {}
  // The error of an op of that type.
  Status(const char* op_type, const std::exception& error);

  [[nodiscard]] TF_Status* get() const { return status_.get(); }
  void check() const;

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_;
};

}  // namespace hvd::tf
