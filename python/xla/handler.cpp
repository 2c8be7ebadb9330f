// Runs one collective for a compiled JAX program. horovod/jax/_lowering.py emits the calls.
//
// The first argument and the first result are the tokens that order the calls; the others pair up
// as the tensors of one operation. The call blocks, which is safe because all ranks make their
// calls in one order.
//
// An allreduce in buckets takes two calls for each. One starts it in place and returns at once. The
// other waits, and copies it to new buffers. All starts come before the first wait, so their order
// may differ between ranks.
//
// A distributed optimizer adds one more call, which counts its step and now and then compares the
// replicas.
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "python/step_counts.h"
#include "python/submit.h"
#include "python/xla/buckets.h"
#include "python/xla/failure.h"
#include "python/xla/ffi.h"
#include "python/xla/replica_check.h"
#include "runtime/include/hvd.h"

namespace hvd::xla {
namespace {

// As in horovod.jax._lowering.
enum class Part : int32_t { whole, first_start, start, finish, count_step };

const void* attribute(const CallFrame& frame, std::string_view name) {
  const Attributes& all = frame.attributes;
  for (int64_t i = 0; i < all.count; ++i) {
    if (std::string_view(all.names[i]->data, all.names[i]->size) == name) return all.values[i];
  }
  throw Failure(HVD_INVALID_ARGUMENT, "the call lacks the attribute " + std::string(name));
}

template <typename Number>
Number number(const CallFrame& frame, std::string_view name) {
  return *static_cast<const Number*>(static_cast<const Scalar*>(attribute(frame, name))->value);
}

std::string text(const CallFrame& frame, std::string_view name) {
  const auto& value = *static_cast<const Text*>(attribute(frame, name));
  return {value.data, value.size};
}

struct Element {
  ElementType type;
  hvd_dtype dtype;
  size_t bytes;
};

const Element& element_of(const Buffer& buffer) {
  using enum ElementType;
  static constexpr Element kElements[] = {
      {float32, HVD_FLOAT32, 4}, {bfloat16, HVD_BFLOAT16, 2},   {float16, HVD_FLOAT16, 2},
      {float64, HVD_FLOAT64, 8}, {complex64, HVD_COMPLEX64, 8}, {complex128, HVD_COMPLEX128, 16},
      {int8, HVD_INT8, 1},       {int16, HVD_INT16, 2},         {int32, HVD_INT32, 4},
      {int64, HVD_INT64, 8},     {uint8, HVD_UINT8, 1},         {uint16, HVD_UINT16, 2},
      {uint32, HVD_UINT32, 4},   {uint64, HVD_UINT64, 8},       {boolean, HVD_BOOL, 1}};
  for (const Element& element : kElements) {
    if (element.type == buffer.type) return element;
  }
  throw Failure(HVD_INVALID_ARGUMENT, "an array has an unsupported dtype");
}

hvd_tensor describe(const Buffer& input, const Buffer& output) {
  const Element& element = element_of(input);
  hvd_tensor tensor = HVD_TENSOR_INIT;
  tensor.input = input.data;
  tensor.output = output.data;
  tensor.output_capacity = element.bytes;
  for (const int64_t extent : std::span(output.dims, output.rank)) tensor.output_capacity *= extent;
  tensor.shape = input.dims;
  tensor.ndim = static_cast<int32_t>(input.rank);
  tensor.dtype = element.dtype;
  return tensor;
}

// Shapes and masks were fixed for the job in which the function was traced. In another job
// reducescatter would write past its output.
void check_job_is_unchanged(const CallFrame& frame, const std::string& name) {
  hvd_topology now = HVD_TOPOLOGY_INIT;
  check(hvd_get_topology(&now));
  const auto rank = number<int32_t>(frame, "rank");
  const auto size = number<int32_t>(frame, "size");
  if (now.rank == rank && now.size == size) return;
  throw Failure(HVD_INVALID_ARGUMENT,
                "'" + name + "' was compiled for rank " + std::to_string(rank) + " of " +
                    std::to_string(size) + ", but this is now rank " + std::to_string(now.rank) +
                    " of " + std::to_string(now.size) + "; compile the function again");
}

void check_rows(hvd_op* op, size_t index, const Buffer& output, const std::string& name) {
  hvd_result result = HVD_RESULT_INIT;
  check(hvd_get_result(op, index, &result));
  if (result.rows == output.dims[0]) return;
  throw Failure(HVD_MISMATCH, "'" + name + "' gave " + std::to_string(result.rows) +
                                  " rows instead of " + std::to_string(output.dims[0]) +
                                  ": under a JAX transformation all ranks must send as many rows");
}

std::span<Buffer* const> arrays(const Buffers& buffers) {
  return std::span(buffers.items, buffers.count).subspan(1);
}

Operation submit(const CallFrame& frame, const std::string& name, uint32_t flags, int32_t device,
                 void* stream) {
  check_job_is_unchanged(frame, name);
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = name.c_str();
  options.process_set = number<int32_t>(frame, "process_set");
  options.device = device;
  options.stream = stream;
  // No call waits before all earlier ones, and all buckets of its own allreduce, are submitted.
  options.flags = flags | HVD_FLAG_ORDERED;
  options.reduce_op = number<int32_t>(frame, "op");
  options.prescale = number<double>(frame, "prescale");
  options.postscale = number<double>(frame, "postscale");
  options.root_rank = number<int32_t>(frame, "root_rank");

  const auto inputs = arrays(frame.arguments);
  const auto outputs = arrays(frame.results);
  std::vector<hvd_tensor> tensors;
  tensors.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) tensors.push_back(describe(*inputs[i], *outputs[i]));

  hvd_op* submitted = nullptr;
  check(submit_kind(number<int32_t>(frame, "kind"), tensors, options, &submitted));
  return {submitted, hvd_release};
}

void run_whole(const CallFrame& frame, int32_t device, void* stream) {
  const std::string name = text(frame, "name");
  const Operation op = submit(frame, name, HVD_FLAG_WAIT_FOLLOWS, device, stream);
  check(hvd_wait_on_stream(op.get(), stream, HVD_FOREVER));
  const auto kind = number<int32_t>(frame, "kind");
  if (kind == kAllgather || kind == kAlltoall) {
    const auto outputs = arrays(frame.results);
    for (size_t i = 0; i < outputs.size(); ++i) check_rows(op.get(), i, *outputs[i], name);
  }
}

// The arguments are the start's results, which keeps XLA from reusing their memory until now. They
// cannot also be this call's results: XLA may copy an aliased argument first, at any earlier point.
void finish_bucket(const CallFrame& frame, hvd_op* op, void* stream) {
  check(hvd_wait_on_stream(op, stream, HVD_FOREVER));
  const auto inputs = arrays(frame.arguments);
  const auto outputs = arrays(frame.results);
  for (size_t i = 0; i < inputs.size(); ++i) {
    hvd_result result = HVD_RESULT_INIT;
    check(hvd_get_result(op, i, &result));
    if (result.bytes != 0 && result.data != inputs[i]->data) {
      throw Failure(HVD_INVALID_ARGUMENT, "XLA has moved an array of '" + text(frame, "name") +
                                              "' while it was being reduced");
    }
    check(hvd_copy_result(op, i, outputs[i]->data, stream));
  }
}

void run_bucket(const CallFrame& frame, Part part, int32_t device, void* stream) {
  StartedBuckets& started = StartedBuckets::instance();
  const StartedBuckets::Key key{number<int32_t>(frame, "process_set"), text(frame, "name")};
  const auto bucket = number<int32_t>(frame, "bucket");
  // An earlier run has left buckets if something else failed between their two calls.
  if (part == Part::first_start) started.abandon(key, stream);
  try {
    if (part == Part::finish) return finish_bucket(frame, started.take(key, bucket).get(), stream);
    // Bucket 0 keeps the name, so a rank whose tree is too small for buckets gets a mismatch.
    const std::string name = key.second + (bucket == 0 ? "" : ".bucket" + std::to_string(bucket));
    started.add(key, bucket, submit(frame, name, 0, device, stream));
  } catch (const std::exception&) {
    started.abandon(key, stream);
    throw;
  }
}

void count_and_check(const CallFrame& frame, bool on_gpu, void* stream) {
  const auto counter = number<int32_t>(frame, "counter");
  const int32_t phase = count_step(counter) % number<int32_t>(frame, "period");
  if (phase != number<int32_t>(frame, "first_step")) return;
  const Buffer& samples = *arrays(frame.arguments)[0];
  const auto count = static_cast<size_t>(samples.dims[0]);
  check_replicas(counter, {static_cast<const float*>(samples.data), count}, on_gpu, stream);
}

// Only text survives the way through XLA, so horovod.jax._errors looks for these class names.
Error* to_xla(const Api& api, const Failure& failure) {
  std::string message = "HorovodInternalError: ";
  ErrorCode code = ErrorCode::aborted;
  if (failure.status == HVD_MISMATCH) {
    message = "HorovodMismatchError: ";
    code = ErrorCode::failed_precondition;
  } else if (failure.status == HVD_INVALID_ARGUMENT) {
    message = "horovod.jax: ";
    code = ErrorCode::invalid_argument;
  }
  message += failure.what();
  NewError error{sizeof(NewError), nullptr, message.c_str(), code};
  return api.new_error(&error);
}

// XLA also calls a handler to ask which version of the interface it speaks.
bool answers_query(const CallFrame& frame) {
  if (frame.extensions == nullptr || frame.extensions->type != ExtensionType::metadata) {
    return false;
  }
  Metadata& metadata = *reinterpret_cast<MetadataQuery*>(frame.extensions)->metadata;
  metadata.version = {sizeof(Version), nullptr, kMajorVersion, kMinorVersion};
  metadata.traits = 0;
  return true;
}

Error* handle(const CallFrame& frame, bool on_gpu) {
  if (answers_query(frame) || frame.stage != Stage::execute) return nullptr;
  const Api& api = *frame.api;
  try {
    Query<void*> stream{sizeof(stream), nullptr, frame.context, nullptr};
    Query<int32_t> device{sizeof(device), nullptr, frame.context, HVD_CPU};
    if (on_gpu) {
      if (api.struct_size < sizeof(Api)) {
        throw Failure(HVD_INVALID_ARGUMENT, "this XLA does not say which GPU a call runs on");
      }
      if (Error* error = api.get_stream(&stream)) return error;
      if (Error* error = api.get_device(&device)) return error;
    }
    if (const auto part = number<Part>(frame, "part"); part == Part::whole) {
      run_whole(frame, device.value, stream.value);
    } else if (part == Part::count_step) {
      count_and_check(frame, on_gpu, stream.value);
    } else {
      run_bucket(frame, part, device.value, stream.value);
    }
    return nullptr;
  } catch (const Failure& failure) {
    return to_xla(api, failure);
  } catch (const std::exception& error) {
    return to_xla(api, {HVD_SYSTEM_ERROR, error.what()});
  }
}

}  // namespace
}  // namespace hvd::xla

extern "C" HVD_API hvd::xla::Error* hvd_xla_cpu(hvd::xla::CallFrame* frame) {
  return hvd::xla::handle(*frame, false);
}

extern "C" HVD_API hvd::xla::Error* hvd_xla_cuda(hvd::xla::CallFrame* frame) {
  return hvd::xla::handle(*frame, true);
}

extern "C" HVD_API void hvd_xla_wait_for_buckets() {
  hvd::xla::StartedBuckets::instance().wait_for_all();
}
