// Defines the ops and registers their kernels, when tf.load_op_library opens this library.
//
// Saved graphs hold these names, inputs and attributes: add only attributes, and with defaults.
#include <array>
#include <utility>

#include "python/tensorflow_bridge/kernels.h"

namespace hvd::tf {
namespace {

constexpr std::array kOpTypes = std::to_array<OpType>({
    {"HorovodAllreduce", Kind::allreduce},
    {"HorovodGroupedAllreduce", Kind::allreduce, true},
    {"HorovodBroadcast", Kind::broadcast},
    {"HorovodGroupedBroadcast", Kind::broadcast, true},
    {"HorovodAllgather", Kind::allgather},
    {"HorovodGroupedAllgather", Kind::allgather, true},
    {"HorovodReducescatter", Kind::reducescatter},
    {"HorovodGroupedReducescatter", Kind::reducescatter, true},
    {"HorovodAlltoall", Kind::alltoall},
    {"HorovodJoin", Kind::join},
    {"HorovodSize", Kind::size},
    {"HorovodLocalSize", Kind::local_size},
    {"HorovodRank", Kind::rank},
    {"HorovodLocalRank", Kind::local_rank},
    {"HorovodProcessSetIncluded", Kind::included},
    {"HorovodCountStep", Kind::count_step},
});

constexpr const char* kDataTypes =
    "{bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, half, bfloat16, float, "
    "double, complex64, complex128}";

void define(const OpType& type) {
  const Api& tf = api();
  TF_OpDefinitionBuilder* const op = tf.NewOpDefinitionBuilder(type.name);
  const auto input = [&](const char* spec) { tf.OpDefinitionBuilderAddInput(op, spec); };
  const auto output = [&](const char* spec) { tf.OpDefinitionBuilderAddOutput(op, spec); };
  const auto attribute = [&](const std::string& spec) {
    tf.OpDefinitionBuilderAddAttr(op, spec.c_str());
  };

  const Kind kind = type.kind;
  if (type.has_tensors()) {
    attribute(type.grouped ? cat("T: list(", kDataTypes, ")") : cat("T: ", kDataTypes));
    input("tensors: T");
    output("results: T");
    if (kind == Kind::alltoall) {
      attribute("num_splits: int >= 0");
      input("splits: num_splits * int64");
      output("received_splits: int32");
    }
    attribute("num_keys: int >= 0");
    input("keys: num_keys * uint8");
    attribute("ignore_name_scope: bool = false");
  } else {
    output("result: int32");
  }
  if (type.has_tensors() || kind == Kind::size || kind == Kind::included) {
    attribute("process_set_id: int = 0");
    attribute("process_set_ranks: list(int) = []");
  }
  if (kind == Kind::allreduce || kind == Kind::reducescatter) {
    attribute("reduce_op: int");
    attribute("prescale_factor: float = 1.0");
    attribute("postscale_factor: float = 1.0");
  }
  if (kind == Kind::broadcast) attribute("root_rank: int");
  if (kind == Kind::count_step) attribute("counter: int");

  // TensorFlow folds a stateless op on constants, and drops one whose result is unused.
  tf.OpDefinitionBuilderSetIsStateful(op, true);
  // Python sets the shapes: in some releases the C API reaches only an op's first output.
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  const Status status;
  tf.RegisterOpDefinition(op, status.get());
  status.check();
}

void add_kernel(const OpType& type, const char* device, const char* label, Create create) {
  const Api& tf = api();
  const Compute blocking = type.is_query() ? run_query : run_collective;
  TF_KernelBuilder* const kernel =
      tf.asynchronous && !type.is_query()
          ? tf.NewAsyncKernelBuilder(type.name, device, create, start_collective, destroy_node)
          : tf.NewKernelBuilder(type.name, device, create, blocking, destroy_node);
  if (label != nullptr) tf.KernelBuilder_Label(kernel, label);
  tf.KernelBuilder_HostMemory(kernel, type.has_tensors() ? "keys" : "result");
  if (type.kind == Kind::alltoall) {
    tf.KernelBuilder_HostMemory(kernel, "splits");
    tf.KernelBuilder_HostMemory(kernel, "received_splits");
  }
  const Status status;
  tf.RegisterKernelBuilder(type.name, kernel, status.get());
  status.check();
}

// TensorFlow passes its callbacks no context, so each op and device needs a function of its own.
template <size_t Index, bool OnGpu>
void* create(TF_OpKernelConstruction* construction) {
  return create_node(kOpTypes[Index], OnGpu, construction);
}

void add_op(const OpType& type, Create on_cpu, Create on_gpu) {
  define(type);
  add_kernel(type, "CPU", nullptr, on_cpu);
  add_kernel(type, "GPU", nullptr, on_gpu);
  // Lets a machine without a GPU run the GPU's kernels, on a stand-in for the driver.
  if (api().KernelBuilder_Label != nullptr) add_kernel(type, "CPU", "as_gpu", on_gpu);
}

template <size_t... Index>
std::string add_ops(std::index_sequence<Index...> /*all*/) {
  try {
    (add_op(kOpTypes[Index], create<Index, false>, create<Index, true>), ...);
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

const std::string load_error = add_ops(std::make_index_sequence<kOpTypes.size()>());

}  // namespace
}  // namespace hvd::tf

// Why the ops could not be registered, or an empty string.
extern "C" HVD_API const char* hvd_tensorflow_load_error() {
  return hvd::tf::load_error.c_str();
}

extern "C" HVD_API int hvd_tensorflow_is_asynchronous() {
  return hvd::tf::load_error.empty() && hvd::tf::api().asynchronous ? 1 : 0;
}
