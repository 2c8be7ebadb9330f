#include "runtime/base/machine.h"

#include <linux/magic.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/address.h"
#include "common/io.h"
#include "common/strings.h"
#include "common/text.h"

namespace hvd {
namespace {

// A container sees its limit at the root of its cgroup tree, of version 2 or else version 1.
size_t quota_in_cores() {
  std::string text = text_if_readable("/sys/fs/cgroup/cpu.max");
  if (text.empty()) {
    text = text_if_readable("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") +
           text_if_readable("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  }
  char* rest = nullptr;
  const long quota = std::strtol(text.c_str(), &rest, 10);
  const long period = std::strtol(rest, nullptr, 10);
  return quota > 0 && period > 0 ? static_cast<size_t>(std::max(quota / period, 1L)) : SIZE_MAX;
}

}  // namespace

std::string kernel_id() {
  const std::string id = text_if_readable("/proc/sys/kernel/random/boot_id");
  return id.empty() ? host_name() : id;
}

// Only an inode of nsfs identifies a namespace. Some releases of gVisor make up a new inode of
// procfs at each lookup, by which no two ranks would share a network stack.
std::string network_stack_id() {
  const char* const path = "/proc/thread-self/ns/net";
  struct statfs file_system{};
  struct stat status{};
  const bool identifies = ::statfs(path, &file_system) == 0 && file_system.f_type == NSFS_MAGIC &&
                          ::stat(path, &status) == 0;
  return identifies ? cat(status.st_ino) : host_name();
}

std::string usable_cpus() {
  cpu_set_t sets[8] = {};  // 8,192 processors.
  ::sched_getaffinity(0, sizeof sets, sets);
  std::string mask(reinterpret_cast<const char*>(sets), sizeof sets);
  mask.erase(mask.find_last_not_of('\0') + 1);
  return mask;
}

size_t cores_for(std::span<const std::string_view> masks) {
  std::string all;
  for (const std::string_view mask : masks) {
    all.resize(std::max(all.size(), mask.size()));
    for (size_t i = 0; i < mask.size(); ++i) all[i] = static_cast<char>(all[i] | mask[i]);
  }
  size_t cores = 0;
  for (const unsigned char byte : all) cores += std::popcount(byte);
  return std::min(cores, quota_in_cores());
}

std::string library_of_an_ancestor(std::string_view name) {
  for (long pid = ::getppid(); pid > 1;) {
    for (const std::string& line : split(text_if_readable(cat("/proc/", pid, "/maps")), '\n')) {
      if (contains(line, cat('/', name))) return line.substr(line.find('/'));
    }
    const std::string status = text_if_readable(cat("/proc/", pid, "/status"));
    const size_t field = status.find("\nPPid:");
    pid = field == std::string::npos ? 0 : std::strtol(&status[field + 6], nullptr, 10);
  }
  return {};
}

}  // namespace hvd
