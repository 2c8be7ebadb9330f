#include "runtime/base/shared_block.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <map>
#include <mutex>

#include "common/error.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

// A memfd of any size can be made and mapped. The process would only be killed when it is used.
void check_against_memory(size_t bytes) {
  struct sysinfo host{};
  if (::sysinfo(&host) == 0 && bytes / host.mem_unit > host.totalram + host.totalswap) {
    fail(ErrorKind::system, "cannot allocate ", bytes, " bytes: this host has less memory");
  }
}

}  // namespace

struct SharedBlock::Registry {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<SharedBlock>> blocks;
};

SharedBlock::Registry& SharedBlock::registry() {
  // The registry is never destroyed, because threads may still run while the process exits.
  static Registry* const instance = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     [] {
                       // What a child writes must not reach its parent's gradients.
                       for (const auto& entry : registry().blocks) entry.second->map_privately();
                       registry().mutex.unlock();
                     });
    return new Registry;
  }();
  return *instance;
}

std::byte* SharedBlock::allocate(size_t bytes) {
  if (bytes == 0) fail(ErrorKind::invalid_argument, "shared memory needs at least one byte");
  check_against_memory(bytes);
  const auto block = std::make_shared<SharedBlock>(bytes);
  const std::lock_guard lock(registry().mutex);
  registry().blocks[block->data_] = block;
  return block->data_;
}

void SharedBlock::release(const void* memory) {
  std::unique_lock lock(registry().mutex);
  const auto entry = registry().blocks.extract(memory);
  lock.unlock();
  if (!entry) {
    fail(ErrorKind::invalid_argument, "this memory is not from hvd_alloc_shared, or is freed");
  }
}

std::shared_ptr<SharedBlock> SharedBlock::containing(const void* begin, size_t bytes) {
  const std::lock_guard lock(registry().mutex);
  const auto after = registry().blocks.upper_bound(begin);
  if (after == registry().blocks.begin()) return nullptr;
  const std::shared_ptr<SharedBlock>& block = std::prev(after)->second;
  const size_t offset =
      reinterpret_cast<uintptr_t>(begin) - reinterpret_cast<uintptr_t>(block->data_);
  return offset + bytes <= block->bytes_ && block->is_shared() ? block : nullptr;
}

SharedBlock::SharedBlock(size_t bytes)
    : file_(::memfd_create("hvdrun-block", MFD_CLOEXEC)), bytes_(bytes) {
  void* memory = MAP_FAILED;
  if (file_ && ::ftruncate(file_.get(), static_cast<off_t>(bytes)) == 0) {
    memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  }
  if (memory == MAP_FAILED) {
    fail(ErrorKind::system, "cannot allocate ", bytes,
         " bytes of shared memory: ", write_error_text(errno));
  }
  data_ = static_cast<std::byte*>(memory);
}

SharedBlock::~SharedBlock() {
  ::munmap(data_, bytes_);
  // Other ranks keep their mappings for a while, which must not keep the pages. A hole frees only
  // those that it covers whole, so it reaches past the end.
  if (is_shared()) {
    ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                static_cast<off_t>(bytes_) + ::sysconf(_SC_PAGESIZE));
  }
}

bool SharedBlock::map_privately() noexcept {
  return shared_.exchange(false) && ::mmap(data_, bytes_, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_FIXED, file_.get(), 0) != MAP_FAILED;
}

void SharedBlock::make_private() noexcept {
  // Whoever comes second must not return before the first has finished.
  const std::lock_guard lock(registry().mutex);
  if (!map_privately()) return;
  // A private page follows the file until it is first written to. Linux has no smaller pages than
  // these. An emulator may report larger ones than the kernel copies.
  constexpr size_t kSmallestPage = 4096;
  for (size_t offset = 0; offset < bytes_; offset += kSmallestPage) {
    auto* first = reinterpret_cast<volatile unsigned char*>(data_ + offset);
    for (unsigned char seen = *first; !__sync_bool_compare_and_swap(first, seen, seen);) {
      seen = *first;
    }
  }
}

}  // namespace hvd
