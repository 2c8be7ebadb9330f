#include "runtime/base/descriptor.h"

#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "common/error.h"

namespace hvd {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> open;
};

Registry& registry() {
  // The registry is never destroyed, because threads may still run while the process exits.
  static Registry* const instance = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     [] {
                       for (const int fd : registry().open) ::close(fd);
                       registry().open.clear();
                       registry().mutex.unlock();
                     });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

Descriptor::Descriptor(int fd, const char* action) : fd_(fd) {
  if (fd < 0) fail_errno("cannot ", action);
  const std::lock_guard lock(registry().mutex);
  registry().open.insert(fd);
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  close();
  fd_ = std::move(other.fd_);
  return *this;
}

void Descriptor::close() noexcept {
  if (!fd_) return;
  const std::lock_guard lock(registry().mutex);
  registry().open.erase(fd_.get());
  fd_.reset();
}

}  // namespace hvd
