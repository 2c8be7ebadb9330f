#include "runtime/transport/shm/shared_region.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/error.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

// Mailboxes shrink in large groups, to keep a round's messages within about this much. But a
// request that is cut across rounds has to be parsed once for each member, so a large group's fits.
constexpr size_t kAllMailboxesBytes = size_t{4} << 20;
constexpr size_t kMinMailboxBytes = size_t{2} << 10;
// Each slot of a reduction needs room for some elements for every channel and node. An allgather
// needs some cache lines for every member besides.
constexpr size_t kMinNetworkStagingBytesPerNode = size_t{16} << 10;

}  // namespace

SharedRegion::Offsets::Offsets(const Layout& layout, const Settings& settings) {
  const auto members = static_cast<size_t>(layout.size());
  const size_t wanted =
      std::min(settings.mailbox_bytes, std::max(kAllMailboxesBytes / members, kMinMailboxBytes));
  mailbox_bytes = (wanted / kLineBytes + 2) * kLineBytes;
  const size_t local_size = layout.local().size();
  mailboxes = local_size * sizeof(RankFlags);
  gathered = texts = staging = mailboxes + 2 * local_size * mailbox_bytes;
  if (layout.nodes() > 1) {
    texts = gathered + (members * sizeof(GatheredMessages::Location) / kLineBytes + 2) * kLineBytes;
    staging = texts + members * mailbox_bytes;
  }
  network_staging = staging + 2 * (local_size + 1) *
                                  std::max(settings.max_shm_chunk_bytes, local_size * kLineBytes);
  total = network_staging;
  if (layout.nodes() > 1) {
    total +=
        std::max(settings.network_staging_bytes,
                 layout.members.size() * kMinNetworkStagingBytesPerNode + 4 * members * kLineBytes);
  }
}

Descriptor SharedRegion::create(const Layout& layout, const Settings& settings) {
  Descriptor memory(::memfd_create("hvdrun", MFD_CLOEXEC), "create shared memory");
  if (::ftruncate(memory.get(), static_cast<off_t>(Offsets(layout, settings).total)) != 0) {
    fail(ErrorKind::system, "cannot size shared memory: ", write_error_text(errno));
  }
  return memory;
}

SharedRegion::SharedRegion(const Descriptor& memory, const Layout& layout, const Settings& settings)
    : offsets_(layout, settings) {
  struct stat status{};
  if (::fstat(memory.get(), &status) != 0 ||
      static_cast<size_t>(status.st_size) != offsets_.total) {
    fail(ErrorKind::system, "the ranks of this host disagree about their shared memory's size");
  }
  void* base = ::mmap(nullptr, offsets_.total, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (base == MAP_FAILED) fail_errno("cannot map ", offsets_.total, " bytes of shared memory");
  ::madvise(base, offsets_.total, MADV_DONTFORK);
  base_ = static_cast<std::byte*>(base);
}

SharedRegion::~SharedRegion() {
  ::munmap(base_, offsets_.total);
}

}  // namespace hvd
