// Two GPUs. The process that STANDIN_NVML_PID_FILE names has a little memory on the first, as a
// stray context has, and works on the second.
#include <cstdlib>
#include <fstream>

namespace {

struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};

unsigned indices[] = {0, 1};

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() {
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned** device) {
  *device = &indices[index];
  return 0;
}

int nvmlDeviceGetUtilizationRates(const unsigned* device, unsigned* percentages) {
  percentages[0] = *device == 1 ? 75 : 5;
  percentages[1] = 10;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(const unsigned* device, unsigned* count,
                                            ProcessInfo* processes) {
  const char* const path = std::getenv("STANDIN_NVML_PID_FILE");
  processes[0] = {.memory = *device == 1 ? 3ULL << 30 : 1 << 20};
  *count = path != nullptr && std::ifstream(path) >> processes[0].pid ? 1 : 0;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
