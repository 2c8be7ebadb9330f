// One run of a kernel, and its tensors. These throw Failure.
#pragma once

#include <string>
#include <vector>

#include "python/tensorflow_bridge/api.h"

namespace hvd::tf {

using Shape = std::vector<int64_t>;

// A reference that keeps a tensor's memory alive.
class Tensor {
 public:
  explicit Tensor(TF_Tensor* tensor = nullptr) : tensor_(tensor, api().DeleteTensor) {}

  [[nodiscard]] TF_Tensor* get() const { return tensor_.get(); }
  [[nodiscard]] DataType type() const { return api().TensorType(get()); }
  [[nodiscard]] hvd_dtype runtime_type() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] size_t bytes() const { return api().TensorByteSize(get()); }
  [[nodiscard]] void* data() const { return api().TensorData(get()); }
  [[nodiscard]] std::string text() const {
    return bytes() == 0 ? "" : std::string(static_cast<const char*>(data()), bytes());
  }

 private:
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> tensor_;
};

class Context {
 public:
  explicit Context(TF_OpKernelContext* context) : context_(context) {}

  [[nodiscard]] int input_count() const { return api().NumInputs(context_); }
  Tensor input(int index);

  Tensor allocate_output(int index, const Shape& shape);
  // Takes over the memory of the input of that index, if nothing else refers to it.
  Tensor reuse_input_or_allocate_output(int index, const Shape& shape);
  // Allocates a tensor that may later become an output.
  Tensor allocate(DataType type, const Shape& shape);
  void set_output(int index, const Tensor& tensor);
  // Sets the only output, an int32 scalar in host memory.
  void set_output(int32_t value);

 private:
  Tensor output(int index, const Shape& shape, int candidates);

  TF_OpKernelContext* context_;
  Status status_;
};

}  // namespace hvd::tf
