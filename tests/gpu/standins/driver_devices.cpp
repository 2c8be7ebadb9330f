// Initialisation, devices and contexts. STANDIN_GPUS is the number of GPUs (default 4).
// The fault "no_context_events" makes cuCtxRecordEvent fail, as it does before CUDA 12.5.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "tests/gpu/standins/driver.h"

namespace standin {
namespace {

struct Machine {
  std::mutex mutex;
  std::atomic<pid_t> initialized_in{0};
  std::deque<Context> contexts;  // By ordinal.
  std::string faults = environment("STANDIN_FAULTS", "");

  static std::string environment(const char* name, const char* otherwise) {
    const char* text = std::getenv(name);
    return text != nullptr ? text : otherwise;
  }
};

// What cuCtxRecordEvent captures of a context besides its default stream: the streams that
// cuStreamCreate has made. A real driver also captures those that have a priority.
struct Activity {
  std::vector<std::shared_ptr<Stream>> streams;
  std::shared_ptr<Stream> follower;  // Waits for the others, so that one event stands for all.
};

struct Activities {
  std::mutex mutex;
  std::map<const Context*, Activity> by_context;
};

std::atomic<size_t> context_synchronizations{0};
std::atomic<size_t> context_events{0};

thread_local std::vector<Context*> context_stack;

void follow(Stream& follower, const std::shared_ptr<Stream>& leader) {
  std::unique_lock lock(leader->mutex);
  const uint64_t position = leader->queued;
  lock.unlock();
  enqueue(follower, [leader, position] {
    std::unique_lock waiting(leader->mutex);
    leader->changed.wait(waiting, [&] { return leader->finished >= position; });
  });
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  for (size_t begin = 0; begin < list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    items.push_back(list.substr(begin, end - begin));
    begin = end + 1;
  }
  return items;
}

std::string uuid_text(int gpu) {
  char text[48];
  std::snprintf(text, sizeof text, "GPU-%08x-5a5a-5a5a-5a5a-5a5a5a5a5a5a", gpu + 1);
  return text;
}

// The list ends at its first entry that does not name exactly one GPU. A repeat voids all of it.
std::vector<int> visible_gpus() {
  const int count = std::stoi(Machine::environment("STANDIN_GPUS", "4"));
  std::string all;
  for (int gpu = 0; gpu < count; ++gpu) all += std::to_string(gpu) + ",";
  std::vector<int> visible;
  for (const std::string& item : split(Machine::environment("CUDA_VISIBLE_DEVICES", all.c_str()))) {
    std::vector<int> named;
    for (int gpu = 0; gpu < count; ++gpu) {
      const bool by_uuid = item.starts_with("GPU-") && uuid_text(gpu).starts_with(item);
      if (by_uuid || item == std::to_string(gpu)) named.push_back(gpu);
    }
    if (named.size() != 1) break;
    require(std::count(visible.begin(), visible.end(), named[0]) == 0, kInvalidDevice);
    visible.push_back(named[0]);
  }
  return visible;
}

Context& context_of(int device) {
  auto& contexts = immortal<Machine>().contexts;
  require(device >= 0 && static_cast<size_t>(device) < contexts.size(), kInvalidDevice);
  return contexts[device];
}

const char* describe(int result) {
  switch (result) {
    case kSuccess:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kOutOfMemory:
      return "out of memory";
    case kNotInitialized:
      return "initialization error";
    case kNoDevice:
      return "no CUDA-capable device is detected";
    case kInvalidDevice:
      return "invalid device ordinal";
    case kInvalidContext:
      return "invalid device context";
    case kInvalidPtx:
      return "a PTX JIT compilation failed";
    case kJitCompilerNotFound:
      return "PTX JIT compiler library not found";
    case kInvalidHandle:
      return "invalid resource handle";
    case kIllegalAddress:
      return "an illegal memory access was encountered";
    case kMisalignedAddress:
      return "misaligned address";
    default:
      return nullptr;
  }
}

}  // namespace

// As with the real driver, a child forked after cuInit can do nothing.
void require_initialized() {
  require(immortal<Machine>().initialized_in == getpid(), kNotInitialized);
}

Context& current_context() {
  require(!context_stack.empty(), kInvalidContext);
  Context& context = *context_stack.back();
  require(context.broken == kSuccess, context.broken);
  return context;
}

bool has_fault(const std::string& fault) {
  auto& machine = immortal<Machine>();
  const std::lock_guard lock(machine.mutex);
  return ("," + machine.faults + ",").find("," + fault + ",") != std::string::npos;
}

extern "C" {

STANDIN_EXPORT void standin_set_faults(const char* faults) {
  auto& machine = immortal<Machine>();
  const std::lock_guard lock(machine.mutex);
  machine.faults = faults;
}

STANDIN_EXPORT int cuInit(unsigned flags) try {
  auto& machine = immortal<Machine>();
  require(flags == 0, kInvalidValue);
  const std::lock_guard lock(machine.mutex);
  if (machine.initialized_in == 0) {
    for (const int gpu : visible_gpus()) {
      machine.contexts.emplace_back(gpu, static_cast<int>(machine.contexts.size()));
    }
    require(!machine.contexts.empty(), kNoDevice);
    machine.initialized_in = getpid();
  }
  require_initialized();
  return kSuccess;
} catch (const Failure& failure) {
  return failure.code;
}

STANDIN_EXPORT int cuDriverGetVersion(int* version) {
  *version = 12040;
  return kSuccess;
}

STANDIN_EXPORT int cuGetErrorString(int result, const char** text) {
  *text = describe(result);
  return *text != nullptr ? kSuccess : kInvalidValue;
}

STANDIN_EXPORT int cuDeviceGetCount(int* count) {
  return entry([&] { *count = static_cast<int>(immortal<Machine>().contexts.size()); });
}

STANDIN_EXPORT int cuDeviceGet(int* device, int ordinal) {
  return entry([&] {
    context_of(ordinal);
    *device = ordinal;
  });
}

STANDIN_EXPORT int cuDeviceGetName(char* name, int size, int device) {
  return entry([&] { std::snprintf(name, size, "Stand-in GPU %d", context_of(device).gpu); });
}

STANDIN_EXPORT int cuDeviceGetUuid(unsigned char* uuid, int device) {
  return entry([&] {
    std::memset(uuid, 0x5a, 16);
    std::memset(uuid, 0, 3);
    uuid[3] = static_cast<unsigned char>(context_of(device).gpu + 1);
  });
}

STANDIN_EXPORT int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  return cuDeviceGetUuid(uuid, device);
}

STANDIN_EXPORT int cuDevicePrimaryCtxRetain(Context** out, int device) {
  return entry([&] {
    Context& context = context_of(device);
    const std::lock_guard lock(immortal<Machine>().mutex);
    if (!context.default_stream) context.default_stream = make_stream(context);
    *out = &context;
  });
}

STANDIN_EXPORT int cuCtxPushCurrent_v2(Context* context) {
  return entry([&] {
    require(context != nullptr, kInvalidValue);
    context_stack.push_back(context);
  });
}

STANDIN_EXPORT int cuCtxPopCurrent_v2(Context** out) {
  return entry([&] {
    require(!context_stack.empty(), kInvalidContext);
    if (out != nullptr) *out = context_stack.back();
    context_stack.pop_back();
  });
}

STANDIN_EXPORT int cuCtxGetCurrent(Context** out) {
  return entry([&] { *out = context_stack.empty() ? nullptr : context_stack.back(); });
}

STANDIN_EXPORT size_t standin_context_synchronizations() {
  return context_synchronizations;
}

STANDIN_EXPORT size_t standin_context_events() {
  return context_events;
}

STANDIN_EXPORT int cuCtxSynchronize() {
  return entry([] {
    ++context_synchronizations;
    synchronize(current_context());
    current_context();
  });
}

STANDIN_EXPORT int cuStreamCreateWithPriority(void** stream, unsigned flags, int priority);
STANDIN_EXPORT int cuEventRecord(void* handle, void* stream);

STANDIN_EXPORT int cuStreamCreate(void** stream, unsigned flags) {
  return entry([&] {
    const auto result = static_cast<Result>(cuStreamCreateWithPriority(stream, flags, 0));
    require(result == kSuccess, result);
    auto& activities = immortal<Activities>();
    const std::lock_guard lock(activities.mutex);
    activities.by_context[&current_context()].streams.push_back(find_stream(*stream));
  });
}

STANDIN_EXPORT int cuCtxRecordEvent(Context* context, void* event) {
  return entry([&] {
    require(!has_fault("no_context_events"), kNotSupported);
    require(context != nullptr, kInvalidContext);
    auto& activities = immortal<Activities>();
    const std::lock_guard lock(activities.mutex);
    Activity& activity = activities.by_context[context];
    if (!activity.follower) activity.follower = make_stream(*context);
    follow(*activity.follower, context->default_stream);
    for (const auto& stream : activity.streams) follow(*activity.follower, stream);
    const auto result = static_cast<Result>(cuEventRecord(event, activity.follower.get()));
    require(result == kSuccess, result);
    ++context_events;
  });
}

}  // extern "C"
}  // namespace standin
