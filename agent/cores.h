// This host's processors, and each worker's share of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hvd {

using Cpus = std::vector<int>;  // Ascending.

// As the kernel writes them: "0-3,8".
Cpus parse_cpu_list(const std::string& text);

struct Processors {
  // Those that we may use, a NUMA node at a time. Each is its hardware threads.
  std::vector<Cpus> cores;
  std::optional<double> quota;  // In cores, if a control group limits our time.
};

// `root` is where /proc and /sys are.
Processors find_processors(const Cpus& allowed, const std::string& root = "");
Cpus allowed_cpus();
// Those on the NUMA node of the device at this PCI address. None if that is unknown.
Cpus cpus_near(const std::string& pci_address, const std::string& root = "");

struct CpuSet {
  Cpus cpus;
  int cores = 0;
};

// For OMP_NUM_THREADS. Hardware threads share a core's vector units, so only cores count.
int threads_for_each(const Processors& processors, int max_local_workers);
// What a worker is bound to. `near_gpu` is by local rank, and may be shorter than `sharers`.
// Workers whose GPUs are near the same cores divide those; all the others divide the rest.
CpuSet cpu_set_of(const Processors& processors, const std::vector<Cpus>& near_gpu, int local_rank,
                  int max_local_workers);

// Binds the calling thread, and so what it starts, for as long as this lives.
class Binding {
 public:
  explicit Binding(const Cpus& cpus);
  Binding(const Binding&) = delete;
  ~Binding();

 private:
  Cpus before_;
};

}  // namespace hvd
