#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <thread>

#include "tests/unit/runtime/ranks.h"

namespace hvd::testing {
namespace {

struct Mapping {
  dev_t device;
  ino_t inode;
  void* address;
  int users;
};

std::mutex mutex;
std::vector<Mapping> mappings;

}  // namespace

const bool kRanksAreThreads = true;

std::vector<std::string> start_and_await(int size, const std::function<void(int rank)>& body) {
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(body, rank);
  return std::vector<std::string>(size);
}

// The linker's --wrap sends the runtime's calls here; see SeparateMappings. It maps whole files.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

decltype(::mmap) __real_mmap;
decltype(::munmap) __real_munmap;

void* __wrap_mmap(void* hint, size_t bytes, int protection, int flags, int fd, off_t offset) {
  struct stat file{};
  if (flags != MAP_SHARED || SeparateMappings::are_wanted || ::fstat(fd, &file) != 0) {
    return __real_mmap(hint, bytes, protection, flags, fd, offset);
  }
  const std::lock_guard lock(mutex);
  for (Mapping& mapping : mappings) {
    if (mapping.device != file.st_dev || mapping.inode != file.st_ino) continue;
    ++mapping.users;
    return mapping.address;
  }
  void* address = __real_mmap(hint, bytes, protection, flags, fd, offset);
  if (address != MAP_FAILED) mappings.push_back({file.st_dev, file.st_ino, address, 1});
  return address;
}

int __wrap_munmap(void* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto mapping = std::ranges::find(mappings, address, &Mapping::address);
  if (mapping != mappings.end()) {
    if (--mapping->users > 0) return 0;
    mappings.erase(mapping);
  }
  return __real_munmap(address, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace hvd::testing
