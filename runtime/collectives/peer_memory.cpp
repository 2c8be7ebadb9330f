#include "runtime/collectives/peer_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

namespace hvd {
namespace {

// Bounds the mappings that one rank costs each of the others.
constexpr size_t kMaxBlocks = 512;
constexpr uint32_t kNoBlock = UINT32_MAX;

}  // namespace

// Where one tensor lies. Members write these in their slots of the staging buffer.
struct PeerMemory::Location {
  uint32_t number = kNoBlock;
  bool is_new = false;
  uint64_t offset = 0;
};

void PeerMemory::Unmap::operator()(std::byte* memory) const {
  ::munmap(memory, bytes);
}

PeerMemory::Location PeerMemory::location_of(const SharedTensor& tensor) {
  auto entry = std::ranges::find_if(offered_, [&](const Offered& offered) {
    return !offered.block.owner_before(tensor.block) && !tensor.block.owner_before(offered.block);
  });
  const bool is_new = entry == offered_.end();
  if (is_new) {
    entry = std::ranges::find_if(offered_, [](const Offered& old) { return old.block.expired(); });
    if (entry == offered_.end() && offered_.size() == kMaxBlocks) return {};
    if (entry == offered_.end()) entry = offered_.emplace(entry);
    *entry = {tensor.block};
  } else if (entry->refused || !tensor.block->is_shared()) {
    return {};
  }
  return {.number = static_cast<uint32_t>(entry - offered_.begin()),
          .is_new = is_new,
          .offset = static_cast<uint64_t>(tensor.data - tensor.block->data())};
}

std::vector<SgList> PeerMemory::locate(std::span<const SharedTensor> mine, size_t element_bytes) {
  const size_t slot_bytes = peers_.settings.max_shm_chunk_bytes;
  if (mine.size() * sizeof(Location) > slot_bytes) return {};
  std::byte* staging = peers_.local.claim_staging();
  const auto locations_of = [&](size_t owner) {
    return reinterpret_cast<Location*>(staging + owner * slot_bytes);
  };
  const auto me = static_cast<size_t>(peers_.layout.local_index);
  for (size_t i = 0; i < mine.size(); ++i) locations_of(me)[i] = location_of(mine[i]);
  peers_.local.barrier();

  std::vector<SgList> mapped(mappings_.size(), SgList(element_bytes));
  bool usable = true;
  for (size_t owner = 0; owner < mapped.size(); ++owner) {
    for (size_t i = 0; i < mine.size(); ++i) {
      const Location location = locations_of(owner)[i];
      const SharedBlock* own = owner == me ? mine[i].block.get() : nullptr;
      // A new block goes round even if this call cannot use it: its owner now counts it as known.
      const bool refused = location.is_new && !distribute(owner, location.number, own);
      usable = usable && !refused && location.number != kNoBlock;
      if (!usable) continue;
      std::byte* block = own != nullptr ? own->data() : mappings_[owner][location.number].get();
      mapped[owner].append(block + location.offset, block + location.offset, mine[i].count);
    }
  }
  if (!usable) mapped.clear();
  return mapped;
}

// This is collective within the node. Only the owner has `block`.
bool PeerMemory::distribute(size_t owner, size_t number, const SharedBlock* block) {
  const bool posted = block != nullptr && block->is_shared() &&
                      peers_.local.descriptor_socket().post(block->descriptor());
  peers_.local.barrier();
  std::vector<Mapping>& theirs = mappings_[owner];
  if (theirs.size() <= number) theirs.resize(number + 1);
  if (block == nullptr) theirs[number] = map(peers_.local.descriptor_socket().peek());
  const bool mapped_by_all = peers_.local.barrier_and(posted || theirs[number] != nullptr);
  if (posted) peers_.local.descriptor_socket().clear();
  if (block != nullptr) offered_[number].refused = !mapped_by_all;
  return mapped_by_all;
}

PeerMemory::Mapping PeerMemory::map(const Descriptor& file) {
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) return {};
  const auto bytes = static_cast<size_t>(status.st_size);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return {};
  ::madvise(memory, bytes, MADV_DONTFORK);
  ::madvise(memory, bytes, MADV_DONTDUMP);
  return {static_cast<std::byte*>(memory), Unmap{bytes}};
}

}  // namespace hvd
