#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "python/tensorflow_bridge/context.h"
#include "python/tensorflow_bridge/node.h"

namespace hvd::tf {

// One run of a collective's kernel. It must not be destroyed between submit() and a wait() that
// returns true, since the runtime uses its tensors.
class Collective {
 public:
  // Reads the inputs and allocates the outputs. Throws Failure.
  Collective(const Node& node, TF_OpKernelContext* context);

  // Whether it is so small that handing it to another thread would cost more than running it.
  [[nodiscard]] bool is_small() const;
  // Throws Failure. `wait_follows` is the runtime's flag of that name.
  void submit(bool wait_follows);
  // Once the operation has ended, this gives TensorFlow its outputs or its error, and returns true.
  bool wait(double seconds) noexcept;

 private:
  struct Operand {
    Shape shape;
    Tensor input, output;
  };

  // The runtime's hvd_options.allocate.
  static void* allocate_result(void* collective, size_t index, int64_t rows, size_t bytes) noexcept;

  void add_operand(int index);
  void read_splits(const Tensor& tensor);
  [[nodiscard]] Shape with_rows(const Operand& operand, Code if_scalar) const;
  void finish();
  void finish_uneven(int index);

  const Node& node_;
  TF_OpKernelContext* const raw_context_;
  Context context_;
  std::string name_;
  int device_ = HVD_CPU;
  ProcessSet set_;
  std::vector<Operand> operands_;
  std::vector<int64_t> splits_;
  std::exception_ptr allocation_failure_;
  std::unique_ptr<hvd_op, void (*)(hvd_op*)> op_{nullptr, hvd_release};
};

void fail_kernel(const Node& node, TF_OpKernelContext* context, const std::exception& error);

}  // namespace hvd::tf
