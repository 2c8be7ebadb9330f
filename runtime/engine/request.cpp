#include "runtime/engine/request.h"

#include "common/wire.h"

namespace hvd {
namespace {

enum Flags : uint8_t { kOnDevice = 1, kScaled = 2 };

template <typename Enum, typename Names>
Enum read_enum(WireReader& in, const Names& names) {
  const uint64_t value = in.number();
  if (value >= names.size()) fail(ErrorKind::system, "received a malformed request");
  return static_cast<Enum>(value);
}

void write_numbers(WireWriter& out, const std::vector<int64_t>& numbers) {
  out.number(numbers.size());
  for (const int64_t number : numbers) out.number(static_cast<uint64_t>(number));
}

std::vector<int64_t> read_numbers(WireReader& in) {
  std::vector<int64_t> numbers(in.count());
  for (int64_t& number : numbers) number = static_cast<int64_t>(in.number());
  return numbers;
}

}  // namespace

size_t Request::bytes() const {
  size_t total = 0;
  for (const TensorSpec& tensor : tensors) total += tensor.bytes();
  return total;
}

void Request::encode(std::string& out) const {
  const bool scaled = prescale != 1 || postscale != 1;
  WireWriter writer(out);
  writer.bytes(name)
      .number(static_cast<uint8_t>(kind))
      .number((on_device ? kOnDevice : 0) | (scaled ? kScaled : 0))
      .number(static_cast<uint8_t>(reduce_op))
      .number(root_rank);
  if (scaled) writer.real(prescale).real(postscale);
  writer.number(tensors.size());
  for (const TensorSpec& tensor : tensors) {
    writer.number(static_cast<uint8_t>(tensor.dtype)).number(tensor.resident ? 1 : 0);
    write_numbers(writer, tensor.shape);
  }
  write_numbers(writer, numbers);
}

std::string_view Request::name_in(std::string_view bytes) {
  return WireReader(bytes).bytes();
}

Request Request::decode(std::string_view bytes) {
  WireReader in(bytes);
  Request request;
  request.name = in.bytes();
  request.kind = read_enum<OpKind>(in, kOpKindNames);
  const uint64_t flags = in.number();
  request.on_device = (flags & kOnDevice) != 0;
  request.reduce_op = read_enum<ReduceOp>(in, kReduceOpNames);
  request.root_rank = in.index();
  if ((flags & kScaled) != 0) {
    request.prescale = in.real();
    request.postscale = in.real();
  }
  request.tensors.resize(in.count());
  for (TensorSpec& tensor : request.tensors) {
    tensor.dtype = read_enum<DType>(in, kDTypeNames);
    tensor.resident = in.number() != 0;
    tensor.shape = read_numbers(in);
  }
  request.numbers = read_numbers(in);
  return request;
}

std::vector<int64_t> Request::own_rows() const {
  if (kind == OpKind::alltoall) return numbers;
  std::vector<int64_t> rows;
  if (kind == OpKind::allgather) {
    for (const TensorSpec& tensor : tensors) rows.push_back(tensor.rows());
  }
  return rows;
}

std::string shape_text(const std::vector<int64_t>& shape) {
  return cat('[', join(shape), ']');
}

}  // namespace hvd
