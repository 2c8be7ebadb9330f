#include "agent/cores.h"

#include <filesystem>
#include <fstream>

#include "common/random.h"
#include "common/text.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

// Two NUMA nodes of four cores. As on many servers, the nodes' cores alternate, and processor
// n + 8 is the second thread of core n.
struct Server {
  Server() {
    write("sys/devices/system/node/online", "0-1\n");
    write("sys/devices/system/node/node0/cpulist", "0,2,4,6,8,10,12,14\n");
    write("sys/devices/system/node/node1/cpulist", "1,3,5,7,9,11,13,15\n");
    write("sys/bus/pci/devices/0000:3b:00.0/local_cpulist", "1,3,5,7,9,11,13,15\n");
    for (int cpu = 0; cpu < 16; ++cpu) {
      write(cat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
            cat(cpu % 8, ',', cpu % 8 + 8, '\n'));
    }
  }
  ~Server() { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  [[nodiscard]] Processors processors(const std::string& allowed = "0-15") const {
    return find_processors(parse_cpu_list(allowed), root);
  }

  std::filesystem::path root = std::filesystem::temp_directory_path() / ("cores-" + random_hex(8));
};

TEST_CASE("threads are a share of the cores that the affinity and the quota leave") {
  const Server server;
  CHECK(threads_per_worker(server.processors(), 1) == 8);
  CHECK(threads_per_worker(server.processors(), 3) == 2);
  CHECK(threads_per_worker(server.processors(), 9) == 1);
  CHECK(threads_per_worker(server.processors("0-1,8-9"), 1) == 2);

  server.write("proc/self/cgroup", "0::/pods/mine\n");
  server.write("sys/fs/cgroup/pods/mine/cpu.max", "max 100000\n");
  CHECK(threads_per_worker(server.processors(), 2) == 4);
  server.write("sys/fs/cgroup/pods/cpu.max", "450000 100000\n");
  CHECK(threads_per_worker(server.processors(), 2) == 2);
  // In a container with cgroup v1, its own group is the root of what is mounted.
  server.write("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n");
  server.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  server.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  CHECK(threads_per_worker(server.processors(), 1) == 3);
}

TEST_CASE("a rank is bound to whole cores of one NUMA node, its GPU's if it has one") {
  const Server server;
  const Processors all = server.processors();
  CHECK(cpu_set_of(all, {}, 0, 4).cpus == Cpus{0, 2, 8, 10});
  CHECK(cpu_set_of(all, {}, 3, 4).cpus == Cpus{5, 7, 13, 15});
  CHECK(cpu_set_of(all, {}, 15, 16).cpus == Cpus{7, 15});

  const Cpus near = cpus_near("0000:3B:00.0", server.root);
  CHECK(cpu_set_of(all, {near, near}, 0, 3).cpus == Cpus{1, 3, 9, 11});
  CHECK(cpu_set_of(all, {near, near}, 1, 3).cpus == Cpus{5, 7, 13, 15});
  CHECK(cpu_set_of(all, {near, near}, 2, 3).cpus == Cpus{0, 2, 4, 6, 8, 10, 12, 14});
  CHECK(cpu_set_of(server.processors("0,2"), {near, near}, 1, 2).cpus == Cpus{2});
}

TEST_CASE("a standing agent's slots divide its cores, each near its GPU if all then have a use") {
  const Server server;
  const Processors all = server.processors();
  const Cpus even{0, 2, 4, 6, 8, 10, 12, 14};
  const Cpus odd{1, 3, 5, 7, 9, 11, 13, 15};
  CHECK(divide_among_slots(all, {}, 2) == std::vector{even, odd});
  CHECK(divide_among_slots(all, {odd, even}, 2) == std::vector{odd, even});
  CHECK(divide_among_slots(all, {odd, odd}, 2) == std::vector{even, odd});
  CHECK(divide_among_slots(server.processors("0-1"), {}, 4) ==
        std::vector<Cpus>{{0}, {1}, {0}, {1}});

  CHECK(threads_per_worker(share_of(all, odd), 2) == 2);
  CHECK(usable_cpus(all) == 16);
  server.write("proc/self/cgroup", "0::/\n");
  server.write("sys/fs/cgroup/cpu.max", "450000 100000\n");
  CHECK(threads_per_worker(share_of(server.processors(), odd), 1) == 2);
  CHECK(usable_cpus(server.processors()) == 4);
}

}  // namespace
}  // namespace hvd
