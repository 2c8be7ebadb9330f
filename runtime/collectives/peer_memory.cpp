#include "runtime/collectives/peer_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

namespace hvd {
namespace {

// Bounds the mappings that one rank costs each of the others.
constexpr size_t kMaxBlocks = 512;
constexpr uint32_t kNoBlock = UINT32_MAX;

}  // namespace

// Where one tensor lies. Members write these in their slots of the window.
struct PeerMemory::Note {
  uint32_t number = kNoBlock;
  bool is_new = false;
  uint64_t offset = 0;
};

void PeerMemory::Unmap::operator()(std::byte* memory) const {
  ::munmap(memory, bytes);
}

PeerMemory::Note PeerMemory::note_for(const Resident& tensor) {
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
  return {static_cast<uint32_t>(entry - offered_.begin()), is_new,
          static_cast<uint64_t>(tensor.data - tensor.block->data())};
}

std::vector<Pieces> PeerMemory::locate(std::span<const Resident> mine, size_t element_bytes) {
  const size_t slot_bytes = team_.settings().local_chunk_bytes;
  if (mine.size() * sizeof(Note) > slot_bytes) return {};
  std::byte* window = team_.claim_window();
  const auto notes_of = [&](size_t place) {
    return reinterpret_cast<Note*>(window + place * slot_bytes);
  };
  const auto me = static_cast<size_t>(team_.layout().my_place);
  for (size_t i = 0; i < mine.size(); ++i) notes_of(me)[i] = note_for(mine[i]);
  team_.sync_local();

  std::vector<Pieces> by_place(mappings_.size(), Pieces(element_bytes));
  bool usable = true;
  for (size_t place = 0; place < by_place.size(); ++place) {
    for (size_t i = 0; i < mine.size(); ++i) {
      const Note note = notes_of(place)[i];
      const SharedBlock* own = place == me ? mine[i].block.get() : nullptr;
      // Even once this call is lost: the owner now takes the block for known.
      const bool refused = note.is_new && !hand_round(place, note.number, own);
      usable = usable && !refused && note.number != kNoBlock;
      if (!usable) continue;
      std::byte* block = own != nullptr ? own->data() : mappings_[place][note.number].get();
      by_place[place].append(block + note.offset, block + note.offset, mine[i].count);
    }
  }
  if (!usable) by_place.clear();
  return by_place;
}

// Collective within the node. Only the owner has `block`.
bool PeerMemory::hand_round(size_t owner, size_t number, const SharedBlock* block) {
  const bool shown =
      block != nullptr && block->is_shared() && team_.hatch().show(block->descriptor());
  team_.sync_local();
  std::vector<Mapping>& theirs = mappings_[owner];
  if (theirs.size() <= number) theirs.resize(number + 1);
  if (block == nullptr) theirs[number] = map(team_.hatch().copy());
  const bool mapped_by_all = team_.all_local(shown || theirs[number] != nullptr);
  if (shown) team_.hatch().clear();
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
