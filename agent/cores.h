// This host's processors, and each worker's CPU set.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hvd {

using Cpus = std::vector<int>;  // The numbers ascend.

// Parses a list as the kernel writes it, such as "0-3,8".
Cpus parse_cpu_list(const std::string& text);

struct Processors {
  // The cores that we may use, ordered by NUMA node. Each is a list of its hardware threads.
  std::vector<Cpus> cores;
  std::optional<double> quota;  // The cgroup's CPU quota in cores, if there is one.
};

// `root` is where /proc and /sys are.
Processors find_processors(const Cpus& allowed, const std::string& root = "");
Cpus allowed_cpus();
// Returns the CPUs on the NUMA node of the device at this PCI address, or none if it is unknown.
Cpus cpus_near(const std::string& pci_address, const std::string& root = "");

struct CpuSet {
  Cpus cpus;
  int cores = 0;
};

// Returns OMP_NUM_THREADS. Hardware threads share a core's vector units, so only cores count.
int threads_per_worker(const Processors& processors, int max_local_workers);
// Returns what a worker is bound to. `near_gpu` is by local rank, and may lack the last ranks.
// Workers whose GPUs are near the same cores divide those; all the others divide the rest.
CpuSet cpu_set_of(const Processors& processors, const std::vector<Cpus>& near_gpu, int local_rank,
                  int max_local_workers);

// Returns the cores' worth of time that the quota allows, but no more than there are CPUs.
int usable_cpus(const Processors& processors);

// A standing agent gives each slot a share of the cores. The agent of a job that has only some of
// the slots finds their CPUs in this variable, as a list.
inline constexpr const char* kCpuShareVariable = "HVDRUN_INTERNAL_CPU_SHARE";
// Returns the CPUs of each slot. If there is a slot for each GPU, they are those near it.
std::vector<Cpus> divide_among_slots(const Processors& processors,
                                     const std::vector<Cpus>& near_gpu, int slots);
// Returns the cores that have those CPUs, with their part of the quota.
Processors share_of(const Processors& processors, const Cpus& cpus);

// Binds the calling thread, and so what it starts, for as long as this lives. No `cpus` leave it
// as it is.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const Cpus& cpus);
  ScopedAffinity(const ScopedAffinity&) = delete;
  ~ScopedAffinity();

 private:
  Cpus before_;
};

}  // namespace hvd
