// An allreduce on one node of tensors in shared blocks, which every rank has mapped. It works on
// them where they are, and has no barrier until the end. Each rank starts on its own part of the
// chunks and then steals from the others', so one that is busy or has lost its core delays nobody.
#include "runtime/collectives/algorithms.h"
#include "runtime/kernels/copy.h"

namespace hvd {
namespace {

// A result is still in cache when it is copied to the third member and beyond.
constexpr size_t kChunkBytes = size_t{64} << 10;

void reduce_into_all(const Reducer& reducer, std::span<std::byte* const> arrays, size_t count) {
  if (!reducer.loads_verbatim()) {
    for (std::byte* array : arrays) reducer.load(array, array, count);
  }
  const bool two_at_once = reducer.stores_verbatim() && arrays.size() > 1;
  reducer.combine(arrays[0], two_at_once ? arrays[1] : nullptr, {arrays.data(), arrays.size()},
                  count);
  if (!reducer.stores_verbatim()) reducer.store(arrays[0], arrays[0], count);
  for (std::byte* array : arrays.subspan(two_at_once ? 2 : 1)) {
    copy_bytes(array, arrays[0], count * reducer.wire_bytes());
  }
}

}  // namespace

void allreduce_direct(const CollectiveCall& call, const CallShape& /*shape*/) {
  Peers& peers = call.peers;
  const Reducer& reducer = *call.reducer;
  const std::span<const SgList> mapped = call.mapped;
  const size_t local_size = mapped.size();
  const size_t chunk_size =
      std::min(kChunkBytes, peers.settings.max_shm_chunk_bytes) / reducer.wire_bytes();
  std::vector<std::byte*> arrays(local_size);
  for (size_t i = 0; i < local_size; ++i) {
    const size_t owner = (peers.layout.local_index + i) % local_size;
    const Range owned = slice_of({0, mapped[0].total()}, local_size, owner, reducer.wire_bytes());
    std::atomic<uint64_t>& taken = peers.local.region().flags(static_cast<int>(owner)).chunks_taken;
    const size_t chunks = divide_up(owned.size(), chunk_size);
    while (taken.load(std::memory_order_relaxed) < chunks) {
      const Range chunk = chunk_of(owned, chunk_size, taken.fetch_add(1));
      mapped[0].visit(chunk, [&](const Piece& piece) {
        for (size_t j = 0; j < local_size; ++j) {
          arrays[j] = mapped[j].output_at(chunk.begin + piece.position);
        }
        reduce_into_all(reducer, arrays, piece.count);
      });
    }
  }
  peers.local.barrier();
  peers.local.release_staging();
}

}  // namespace hvd
