#include "python/tensorflow_bridge/context.h"

#include <utility>

namespace hvd::tf {
namespace {

// The numbers are the values of TF_DataType.
constexpr std::pair<DataType, hvd_dtype> kTypes[] = {
    {1, HVD_FLOAT32}, {2, HVD_FLOAT64},     {3, HVD_INT32},    {4, HVD_UINT8},   {5, HVD_INT16},
    {6, HVD_INT8},    {8, HVD_COMPLEX64},   {9, HVD_INT64},    {10, HVD_BOOL},   {14, HVD_BFLOAT16},
    {17, HVD_UINT16}, {18, HVD_COMPLEX128}, {19, HVD_FLOAT16}, {22, HVD_UINT32}, {23, HVD_UINT64}};

}  // namespace

hvd_dtype Tensor::runtime_type() const {
  const DataType own = type();
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == own) return ours;
  }
  throw Failure(Code::invalid_argument, "only tensors of numbers or booleans are supported");
}

Shape Tensor::shape() const {
  Shape extents(api().NumDims(get()));
  for (size_t i = 0; i < extents.size(); ++i) extents[i] = api().Dim(get(), static_cast<int>(i));
  return extents;
}

Tensor Context::input(int index) {
  TF_Tensor* tensor = nullptr;
  api().GetInput(context_, index, &tensor, status_.get());
  status_.check();
  return Tensor(tensor);
}

Tensor Context::output(int index, const Shape& shape, int candidates) {
  int reused = 0;
  Tensor tensor(api().ForwardInputOrAllocateOutput(context_, &index, candidates, index,
                                                   shape.data(), static_cast<int>(shape.size()),
                                                   &reused, status_.get()));
  status_.check();
  return tensor;
}

Tensor Context::allocate_output(int index, const Shape& shape) {
  return output(index, shape, 0);
}

Tensor Context::reuse_input_or_allocate_output(int index, const Shape& shape) {
  return output(index, shape, 1);
}

Tensor Context::allocate(DataType type, const Shape& shape) {
  AllocatorAttributes on_device;
  Tensor tensor(api().AllocateTemp(context_, type, shape.data(), static_cast<int>(shape.size()),
                                   &on_device, status_.get()));
  status_.check();
  return tensor;
}

void Context::set_output(int index, const Tensor& tensor) {
  api().SetOutput(context_, index, tensor.get(), status_.get());
  status_.check();
}

void Context::set_output(int32_t value) {
  *static_cast<int32_t*>(allocate_output(0, {}).data()) = value;
}

}  // namespace hvd::tf
