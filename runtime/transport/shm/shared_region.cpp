#include "runtime/transport/shm/shared_region.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/error.h"
#include "common/resource_limits.h"

namespace hvd {
namespace {

// Cells shrink in large teams, to keep a round's messages within about this much. But a
// request that is cut across rounds has to be parsed once for each member, so a large group's fits.
constexpr size_t kBoardBytes = size_t{4} << 20;
constexpr size_t kLeastCellBytes = size_t{2} << 10;
// Room in each of a reduction's slots for some elements for every lane and node. A gathering
// needs some lines for every member besides.
constexpr size_t kLeastRingBytesPerNode = size_t{16} << 10;

}  // namespace

Segment::Plan::Plan(const Layout& layout, const Settings& settings) {
  const auto members = static_cast<size_t>(layout.size());
  const size_t wanted =
      std::min(settings.board_cell_bytes, std::max(kBoardBytes / members, kLeastCellBytes));
  cell_bytes = (wanted / kLineBytes + 2) * kLineBytes;
  const size_t places = layout.local().size();
  board = places * sizeof(Seat);
  digest = texts = window = board + 2 * places * cell_bytes;
  if (layout.nodes() > 1) {
    texts = digest + (members * sizeof(Digest::Place) / kLineBytes + 2) * kLineBytes;
    window = texts + members * cell_bytes;
  }
  ring = window + 2 * (places + 1) * std::max(settings.local_chunk_bytes, places * kLineBytes);
  total = ring;
  if (layout.nodes() > 1) {
    total += std::max(settings.ring_bytes,
                      layout.members.size() * kLeastRingBytesPerNode + 4 * members * kLineBytes);
  }
}

Descriptor Segment::create(const Layout& layout, const Settings& settings) {
  Descriptor memory(::memfd_create("hvdrun", MFD_CLOEXEC), "create shared memory");
  if (::ftruncate(memory.get(), static_cast<off_t>(Plan(layout, settings).total)) != 0) {
    fail(ErrorKind::system, "cannot size shared memory: ", write_error_text(errno));
  }
  return memory;
}

Segment::Segment(const Descriptor& memory, const Layout& layout, const Settings& settings)
    : plan_(layout, settings) {
  struct stat status{};
  if (::fstat(memory.get(), &status) != 0 || static_cast<size_t>(status.st_size) != plan_.total) {
    fail(ErrorKind::system, "the ranks of this host disagree about their shared memory's size");
  }
  void* base = ::mmap(nullptr, plan_.total, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (base == MAP_FAILED) fail_errno("cannot map ", plan_.total, " bytes of shared memory");
  ::madvise(base, plan_.total, MADV_DONTFORK);
  base_ = static_cast<std::byte*>(base);
}

Segment::~Segment() {
  ::munmap(base_, plan_.total);
}

}  // namespace hvd
