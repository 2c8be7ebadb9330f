#include "agent/cores.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <map>
#include <set>

#include "common/error.h"
#include "common/io.h"
#include "common/strings.h"

namespace hvd {
namespace {

// Linux cannot be built for more CPUs than this.
constexpr int kMaxCpus = 8192;
constexpr size_t kSets = kMaxCpus / CPU_SETSIZE;
constexpr size_t kMaskBytes = kSets * sizeof(cpu_set_t);

bool bind_to(const Cpus& cpus) {
  std::vector<cpu_set_t> mask(kSets);
  for (const int cpu : cpus) CPU_SET_S(cpu, kMaskBytes, mask.data());
  return ::sched_setaffinity(0, kMaskBytes, mask.data()) == 0;
}

Cpus intersection(const Cpus& one, const Cpus& other) {
  Cpus both;
  std::ranges::set_intersection(one, other, std::back_inserter(both));
  return both;
}

// Parses "QUOTA PERIOD", where the quota is "max" or -1 if there is none.
std::optional<double> quota_of(const std::string& text) {
  const std::vector<std::string> words = split_words(text);
  if (words.size() != 2) return std::nullopt;
  const auto time = parse_real(words[0]);
  const auto period = parse_real(words[1]);
  return time > 0 && period > 0 ? std::optional(*time / *period) : std::nullopt;
}

// Returns the lowest quota of our cgroup and its ancestors, in cgroup v1 or v2.
std::optional<double> find_quota(const std::string& root) {
  std::optional<double> lowest;
  for (const std::string& line : split(text_if_readable(root + "/proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3) continue;
    const bool is_v1 = std::ranges::count(split_list(fields[1]), "cpu") > 0;
    if (!is_v1 && !fields[1].empty()) continue;
    for (std::filesystem::path group = fields[2];; group = group.parent_path()) {
      const std::string folder = cat(root, "/sys/fs/cgroup", is_v1 ? "/cpu" : "", group.native());
      const auto quota = quota_of(is_v1 ? cat(text_if_readable(folder + "/cpu.cfs_quota_us"), ' ',
                                              text_if_readable(folder + "/cpu.cfs_period_us"))
                                        : text_if_readable(folder + "/cpu.max"));
      if (quota && (!lowest || quota < lowest)) lowest = quota;
      if (!group.has_relative_path()) break;
    }
  }
  return lowest;
}

std::vector<Cpus> cores_within(const std::vector<Cpus>& cores, const Cpus& cpus) {
  std::vector<Cpus> some;
  std::ranges::copy_if(cores, std::back_inserter(some),
                       [&](const Cpus& core) { return !intersection(core, cpus).empty(); });
  return some;
}

// Returns part `index` of `parts`. With too few cores for that, workers share them.
CpuSet part_of(const std::vector<Cpus>& cores, size_t index, size_t parts) {
  const size_t first = index * cores.size() / parts;
  const size_t end = std::max((index + 1) * cores.size() / parts, first + 1);
  Cpus cpus;
  for (size_t i = first; i < end; ++i) cpus.insert(cpus.end(), cores[i].begin(), cores[i].end());
  std::ranges::sort(cpus);
  return {cpus, static_cast<int>(end - first)};
}

}  // namespace

Cpus parse_cpu_list(const std::string& text) {
  std::set<int> cpus;
  for (const std::string& range : split_list(trim(text))) {
    const std::vector<std::string> ends = split(range, '-');
    const int64_t last = std::min<int64_t>(parse_integer(ends.back()).value_or(-1), kMaxCpus - 1);
    for (int64_t cpu = parse_integer(ends[0]).value_or(kMaxCpus); cpu <= last; ++cpu) {
      cpus.insert(static_cast<int>(cpu));
    }
  }
  return {cpus.begin(), cpus.end()};
}

Cpus allowed_cpus() {
  std::vector<cpu_set_t> mask(kSets);
  if (::sched_getaffinity(0, kMaskBytes, mask.data()) != 0) fail_errno("cannot count the cores");
  Cpus cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, kMaskBytes, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

Processors find_processors(const Cpus& allowed, const std::string& root) {
  const std::string system = root + "/sys/devices/system";
  Cpus in_order;
  for (const int node : parse_cpu_list(text_if_readable(system + "/node/online"))) {
    const Cpus cpus = parse_cpu_list(text_if_readable(cat(system, "/node/node", node, "/cpulist")));
    std::ranges::set_intersection(cpus, allowed, std::back_inserter(in_order));
  }
  in_order.insert(in_order.end(), allowed.begin(), allowed.end());  // Some are on no known node.

  Processors processors{.quota = find_quota(root)};
  std::set<int> seen;
  for (const int cpu : in_order) {
    if (seen.contains(cpu)) continue;
    const std::string siblings = cat(system, "/cpu/cpu", cpu, "/topology/thread_siblings_list");
    Cpus core = intersection(parse_cpu_list(text_if_readable(siblings)), allowed);
    if (!std::ranges::binary_search(core, cpu)) core = {cpu};
    seen.insert(core.begin(), core.end());
    processors.cores.push_back(std::move(core));
  }
  return processors;
}

Cpus cpus_near(const std::string& pci_address, const std::string& root) {
  return parse_cpu_list(text_if_readable(
      cat(root, "/sys/bus/pci/devices/", lower_case(pci_address), "/local_cpulist")));
}

int threads_per_worker(const Processors& processors, int max_local_workers) {
  const auto cores = static_cast<double>(processors.cores.size());
  return std::max(
      1, static_cast<int>(std::min(cores, processors.quota.value_or(cores)) / max_local_workers));
}

CpuSet cpu_set_of(const Processors& processors, const std::vector<Cpus>& near_gpu, int local_rank,
                  int max_local_workers) {
  // Ranks are grouped by their GPUs' cores, of which a scheduler may have given us none.
  std::map<std::vector<Cpus>, std::vector<int>> groups;
  std::vector<Cpus> own;
  for (int rank = 0; rank < std::max(max_local_workers, local_rank + 1); ++rank) {
    std::vector<Cpus> near;
    if (rank < std::ssize(near_gpu)) near = cores_within(processors.cores, near_gpu[rank]);
    if (rank == local_rank) own = near;
    groups[near].push_back(rank);
  }
  const std::vector<int>& group = groups[own];
  if (own.empty()) {
    own = processors.cores;
    for (const auto& [taken, ranks] : groups) {
      std::erase_if(own, [&](const Cpus& core) { return std::ranges::count(taken, core) > 0; });
    }
    if (own.empty()) own = processors.cores;
  }
  return part_of(own, std::ranges::find(group, local_rank) - group.begin(), group.size());
}

int usable_cpus(const Processors& processors) {
  double cpus = 0;
  for (const Cpus& core : processors.cores) cpus += static_cast<double>(core.size());
  return std::max(1, static_cast<int>(std::min(cpus, processors.quota.value_or(cpus))));
}

std::vector<Cpus> divide_among_slots(const Processors& processors,
                                     const std::vector<Cpus>& near_gpu, int slots) {
  const std::vector<Cpus>& cores = processors.cores;
  std::vector<Cpus> shares(slots);
  if (std::ssize(near_gpu) == slots) {
    std::multiset<Cpus> given;
    for (int slot = 0; slot < slots; ++slot) {
      shares[slot] = cpu_set_of(processors, near_gpu, slot, slots).cpus;
      for (const Cpus& core : cores_within(cores, shares[slot])) given.insert(core);
    }
    // Nearness is not worth a core that is idle or that two jobs share.
    if (std::ranges::is_permutation(given, cores)) return shares;
  }
  // Where slots outnumber cores, neighbours get different ones, because a job takes neighbours.
  for (int slot = 0; slot < slots; ++slot) {
    shares[slot] =
        slots > std::ssize(cores) ? cores[slot % cores.size()] : part_of(cores, slot, slots).cpus;
  }
  return shares;
}

Processors share_of(const Processors& processors, const Cpus& cpus) {
  Processors share{.cores = cores_within(processors.cores, cpus)};
  if (processors.quota) {
    share.quota = *processors.quota * static_cast<double>(share.cores.size()) /
                  static_cast<double>(processors.cores.size());
  }
  return share;
}

ScopedAffinity::ScopedAffinity(const Cpus& cpus) {
  if (cpus.empty()) return;
  before_ = allowed_cpus();
  if (!bind_to(cpus)) fail_errno("cannot bind a worker to the processors ", join(cpus));
}

ScopedAffinity::~ScopedAffinity() {
  if (!before_.empty()) bind_to(before_);
}

}  // namespace hvd
