#include "agent/sampling/gpu_usage.h"

#include <dlfcn.h>

#include <array>
#include <span>

namespace hvd {
namespace {

// These are nvmlProcessInfo_v2_t and nvmlUtilization_t.
struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};
struct Utilization {
  unsigned gpu;
  unsigned memory;
};
constexpr auto kNotAvailable = ~0ULL;

struct Nvml {
  Nvml() {
    void* const library = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    const auto load = [library]<typename Function>(Function*& function, const char* name) {
      return (function = reinterpret_cast<Function*>(::dlsym(library, name))) != nullptr;
    };
    int (*init)() = nullptr;
    int (*get_count)(unsigned*) = nullptr;
    const bool works = library != nullptr && load(init, "nvmlInit_v2") &&
                       load(get_count, "nvmlDeviceGetCount_v2") &&
                       load(get_device, "nvmlDeviceGetHandleByIndex_v2") &&
                       load(get_utilization, "nvmlDeviceGetUtilizationRates") &&
                       load(get_processes, "nvmlDeviceGetComputeRunningProcesses_v2") &&
                       init() == 0 && get_count(&count) == 0;
    if (!works) count = 0;
  }

  unsigned count = 0;
  int (*get_device)(unsigned, void**) = nullptr;
  int (*get_utilization)(void*, Utilization*) = nullptr;
  int (*get_processes)(void*, unsigned*, ProcessInfo*) = nullptr;
};

}  // namespace

GpuUsage read_gpu_usage() {
  static const Nvml nvml;
  GpuUsage usage;
  for (unsigned index = 0; index < nvml.count; ++index) {
    void* device = nullptr;
    Utilization utilization{};
    std::array<ProcessInfo, 256> processes{};
    unsigned count = processes.size();
    if (nvml.get_device(index, &device) != 0 || nvml.get_utilization(device, &utilization) != 0 ||
        nvml.get_processes(device, &count, processes.data()) != 0) {
      continue;
    }
    for (const ProcessInfo& process : std::span(processes).first(count)) {
      const uint64_t memory = process.memory == kNotAvailable ? 0 : process.memory;
      pb::Usage::Gpu& gpu = usage[static_cast<pid_t>(process.pid)];
      if (memory < gpu.memory()) continue;
      gpu.set_memory(memory);
      gpu.set_busy(utilization.gpu / 100.0);
    }
  }
  return usage;
}

}  // namespace hvd
