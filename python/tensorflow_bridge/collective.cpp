#include "python/tensorflow_bridge/collective.h"

#include <algorithm>

#include "python/tensorflow_bridge/gpu.h"

namespace hvd::tf {
namespace {

constexpr size_t kSmallBytes = size_t{256} << 10;
// On the CPU an allgather's output is allocated as if all ranks sent as much as this one. Above
// this size a wrong guess could exhaust the memory, so the result is copied once its size is known.
constexpr size_t kMaxGuessBytes = size_t{1} << 30;

}  // namespace

Collective::Collective(const Node& node, TF_OpKernelContext* context)
    : node_(node), raw_context_(context), context_(context) {
  if (node.type.kind == Kind::reducescatter && node.reduce_op != HVD_SUM &&
      node.reduce_op != HVD_AVERAGE) {
    throw Failure(Code::aborted, "op must be Average or Sum, not ", node.reduce_op);
  }
  int count = context_.input_count();
  name_ = node.has_key ? context_.input(--count).text() : node.name;
  if (node.has_splits) read_splits(context_.input(--count));
  check(node.find_set(set_));
  // The tensors may all be empty, and then have no address to ask about.
  if (node.on_gpu) device_ = gpu::ordinal_of(context_.allocate(kUint8, {1}).data());
  operands_.reserve(count);
  for (int i = 0; i < count; ++i) add_operand(i);
}

void Collective::read_splits(const Tensor& tensor) {
  const Shape shape = tensor.shape();
  if (shape.size() != 1 || shape[0] == 0) {
    throw Failure(Code::invalid_argument, "splits must be a vector with an entry for each rank");
  }
  const auto* const rows = static_cast<const int64_t*>(tensor.data());
  splits_.assign(rows, rows + shape[0]);
}

Shape Collective::with_rows(const Operand& operand, Code if_scalar) const {
  if (!operand.shape.empty()) return operand.shape;
  throw Failure(if_scalar, name_.empty() ? "the input" : name_,
                " is a scalar, which has no dimension 0 to work along; reshape it to one element");
}

void Collective::add_operand(int index) {
  Operand& operand = operands_.emplace_back();
  operand.shape = context_.input(index).shape();
  const Kind kind = node_.type.kind;
  // The output is allocated first, because our own reference to the input would prevent its reuse.
  if (kind == Kind::allreduce || kind == Kind::broadcast) {
    operand.output = context_.reuse_input_or_allocate_output(index, operand.shape);
  }
  operand.input = context_.input(index);

  if (kind == Kind::reducescatter) {
    Shape shape = with_rows(operand, Code::invalid_argument);
    shape[0] = (shape[0] / set_.size) + (set_.group_rank < shape[0] % set_.size ? 1 : 0);
    operand.output = context_.allocate_output(index, shape);
  } else if (kind == Kind::allgather || kind == Kind::alltoall) {
    const bool gathers = kind == Kind::allgather;
    Shape guess = with_rows(operand, gathers ? Code::failed_precondition : Code::invalid_argument);
    if (gathers) guess[0] *= operand.input.bytes() * set_.size <= kMaxGuessBytes ? set_.size : 0;
    // Without room the runtime calls allocate_result, so a GPU's result is never copied.
    if (node_.on_gpu) guess[0] = 0;
    operand.output = context_.allocate(operand.input.type(), guess);
  }
}

void* Collective::allocate_result(void* collective, size_t index, int64_t rows,
                                  size_t /*bytes*/) noexcept {
  Collective& self = *static_cast<Collective*>(collective);
  try {
    Operand& operand = self.operands_[index];
    Shape shape = operand.shape;
    shape[0] = rows;
    operand.output = self.context_.allocate(operand.input.type(), shape);
    // Kernels that were queued since the submission may still be using that memory.
    gpu::stream_behind_queued_work(self.device_);
    return operand.output.data();
  } catch (const std::exception&) {
    self.allocation_failure_ = std::current_exception();
    return nullptr;
  }
}

bool Collective::is_small() const {
  size_t bytes = 0;
  for (const Operand& operand : operands_) bytes += operand.input.bytes();
  return bytes <= kSmallBytes;
}

void Collective::submit(bool wait_follows) {
  std::vector<hvd_tensor> tensors;
  tensors.reserve(operands_.size());
  for (const Operand& operand : operands_) {
    tensors.push_back({sizeof(hvd_tensor), operand.input.data(), operand.output.data(),
                       operand.output.bytes(), operand.shape.data(),
                       static_cast<int32_t>(operand.shape.size()), operand.input.runtime_type()});
  }
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = name_.c_str();
  options.process_set = set_.id;
  options.device = device_;
  options.flags =
      (wait_follows ? HVD_FLAG_WAIT_FOLLOWS : 0) | (node_.type.grouped ? HVD_FLAG_GROUPED : 0);
  options.reduce_op = node_.reduce_op;
  options.prescale = node_.prescale;
  options.postscale = node_.postscale;
  options.root_rank = node_.root_rank;
  options.split_count = static_cast<int32_t>(splits_.size());
  options.splits = node_.has_splits ? splits_.data() : nullptr;
  options.allocate = node_.on_gpu ? allocate_result : nullptr;
  options.allocate_context = this;

  // Queued kernels may still be writing the inputs, or using the memory that the outputs got.
  if (node_.on_gpu) options.stream = gpu::stream_behind_queued_work(device_);
  hvd_op* op = nullptr;
  check(submit_kind(static_cast<int>(node_.type.kind), tensors, options, &op));
  op_.reset(op);
}

bool Collective::wait(double seconds) noexcept {
  const hvd_status status = hvd_wait(op_.get(), seconds);
  if (status == HVD_PENDING) return false;
  try {
    if (allocation_failure_) std::rethrow_exception(allocation_failure_);
    check(status);
    finish();
  } catch (const std::exception& error) {
    fail_kernel(node_, raw_context_, error);
  }
  return true;
}

void Collective::finish() {
  const Kind kind = node_.type.kind;
  if (kind == Kind::allgather || kind == Kind::alltoall) {
    for (size_t i = 0; i < operands_.size(); ++i) finish_uneven(static_cast<int>(i));
  }
  if (kind != Kind::alltoall && kind != Kind::join) return;
  hvd_result result = HVD_RESULT_INIT;
  check(hvd_get_result(op_.get(), 0, &result));
  if (kind == Kind::join) return context_.set_output(result.last_joined_rank);
  const Tensor received = context_.allocate_output(1, {result.split_count});
  std::copy_n(result.received_splits, result.split_count, static_cast<int32_t*>(received.data()));
}

void Collective::finish_uneven(int index) {
  const Operand& operand = operands_[index];
  hvd_result result = HVD_RESULT_INIT;
  check(hvd_get_result(op_.get(), index, &result));
  Shape shape = operand.output.shape();
  if (shape[0] == result.rows) return context_.set_output(index, operand.output);

  shape[0] = result.rows;
  const Tensor output = context_.allocate_output(index, shape);
  // On a GPU only a result without bytes gets here.
  check(hvd_copy_result(op_.get(), index, output.data(), nullptr));
}

void fail_kernel(const Node& node, TF_OpKernelContext* context, const std::exception& error) {
  api().OpKernelContext_Failure(context, Status(node.type.name, error).get());
}

}  // namespace hvd::tf
