#include "python/tensorflow_bridge/kernels.h"

#include "python/step_counts.h"
#include "python/tensorflow_bridge/waiter.h"

namespace hvd::tf {
namespace {

// How long a kernel waits on TensorFlow's thread. In a graph, that thread has other ops to run.
constexpr double kInlineWaitInGraph = 200e-6;
constexpr double kInlineWaitIfEager = 5e-3;

// The results of process_set_included_op other than yes and no.
constexpr int32_t kNotInitialized = -1;
constexpr int32_t kUnknownSet = -3;

bool is_counter(std::string_view part) {
  return part.size() > 1 && part[0] == '_' &&
         part.find_first_not_of("0123456789", 1) == std::string_view::npos;
}

// Inlining turns the body of a loop into "while/body/_12/...". That number counts the graph's other
// nodes, which may differ between ranks, and the rest of the name is unique without it.
std::string key_of(std::string_view node_name, bool ignore_scope) {
  std::string key;
  for (size_t slash = 0; (slash = node_name.find('/')) != std::string_view::npos;) {
    if (!ignore_scope && !is_counter(node_name.substr(0, slash))) {
      key += node_name.substr(0, slash + 1);
    }
    node_name.remove_prefix(slash + 1);
  }
  return key += node_name;
}

template <typename T>
T attribute(TF_OpKernelConstruction* construction, const char* name, T absent,
            void (*get)(TF_OpKernelConstruction*, const char*, T*, TF_Status*)) {
  const Status status;
  T value = absent;
  if (api().OpKernelConstruction_HasAttr(construction, name, status.get())) {
    get(construction, name, &value, status.get());
  }
  status.check();
  return value;
}

std::vector<int32_t> integers(TF_OpKernelConstruction* construction, const char* name) {
  const Status status;
  if (!api().OpKernelConstruction_HasAttr(construction, name, status.get())) return {};
  int32_t count = 0;
  int32_t unused = 0;
  api().OpKernelConstruction_GetAttrSize(construction, name, &count, &unused, status.get());
  status.check();
  if (count <= 0) return {};
  std::vector<int32_t> values(count);
  api().OpKernelConstruction_GetAttrInt32List(construction, name, values.data(), count,
                                              status.get());
  status.check();
  return values;
}

Node read_node(const OpType& type, bool on_gpu, TF_OpKernelConstruction* construction) {
  const auto integer = [&](const char* name) {
    return attribute(construction, name, 0, api().OpKernelConstruction_GetAttrInt32);
  };
  const auto factor = [&](const char* name) {
    return attribute(construction, name, 1.0F, api().OpKernelConstruction_GetAttrFloat);
  };
  if (integer("num_keys") > 1 || integer("num_splits") > 1) {
    throw Failure(Code::invalid_argument, "it takes at most one key and one vector of splits");
  }
  const bool ignore_scope = attribute<unsigned char>(construction, "ignore_name_scope", 0,
                                                     api().OpKernelConstruction_GetAttrBool) != 0;
  const StringView name = api().OpKernelConstruction_GetName(construction);
  return {.type = type,
          .on_gpu = on_gpu,
          .has_splits = integer("num_splits") == 1,
          .has_key = integer("num_keys") == 1,
          .name = key_of({name.data, name.length}, ignore_scope),
          .set_ranks = integers(construction, "process_set_ranks"),
          .set_id = integer("process_set_id"),
          .reduce_op = integer("reduce_op"),
          .root_rank = integer("root_rank"),
          .counter = integer("counter"),
          .prescale = factor("prescale_factor"),
          .postscale = factor("postscale_factor")};
}

int32_t query_value(const Node& node) {
  const Kind kind = node.type.kind;
  if (kind == Kind::count_step) return count_step(node.counter);
  if (kind == Kind::size || kind == Kind::included) {
    ProcessSet set;
    const hvd_status status = node.find_set(set);
    if (kind == Kind::included && status == HVD_NOT_INITIALIZED) return kNotInitialized;
    if (kind == Kind::included && status == HVD_INVALID_ARGUMENT) return kUnknownSet;
    check(status);
    return kind == Kind::size ? set.size : static_cast<int32_t>(set.group_rank >= 0);
  }
  hvd_topology topology = HVD_TOPOLOGY_INIT;
  check(hvd_get_topology(&topology));
  if (kind == Kind::rank) return topology.rank;
  return kind == Kind::local_rank ? topology.local_rank : topology.local_size;
}

}  // namespace

void* create_node(const OpType& type, bool on_gpu, TF_OpKernelConstruction* construction) noexcept {
  try {
    return std::make_unique<Node>(read_node(type, on_gpu, construction)).release();
  } catch (const std::exception& error) {
    api().OpKernelConstruction_Failure(construction, Status(type.name, error).get());
    return nullptr;
  }
}

void destroy_node(void* node) noexcept {
  delete static_cast<Node*>(node);
}

void run_query(void* node, TF_OpKernelContext* context) noexcept {
  const Node& self = *static_cast<const Node*>(node);
  try {
    Context(context).set_output(query_value(self));
  } catch (const std::exception& error) {
    fail_kernel(self, context, error);
  }
}

void start_collective(void* node, TF_OpKernelContext* context, Done* done) noexcept {
  const Node& self = *static_cast<const Node*>(node);
  try {
    auto collective = std::make_unique<Collective>(self, context);
    const double in_graph = collective->is_small() ? kInlineWaitInGraph : 0;
    Waiter::instance().run(std::move(collective), *done,
                           self.has_key ? kInlineWaitIfEager : in_graph);
  } catch (const std::exception& error) {
    fail_kernel(self, context, error);
    (*done)();
  }
}

void run_collective(void* node, TF_OpKernelContext* context) noexcept {
  const Node& self = *static_cast<const Node*>(node);
  try {
    Collective collective(self, context);
    collective.submit(true);
    collective.wait(HVD_FOREVER);
  } catch (const std::exception& error) {
    fail_kernel(self, context, error);
  }
}

}  // namespace hvd::tf
