#include "runtime/collectives/direct_reduction.h"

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

DirectReduction::DirectReduction(ProcessGroup& group) : group_(group) {
  group_.region()
      .flags(group_.layout().local_index)
      .chunks_taken.store(0, std::memory_order_relaxed);
}

void DirectReduction::run(const Reducer& reducer,
                          std::span<const ScatterGatherList> by_local_index) {
  const size_t local_size = by_local_index.size();
  const size_t chunk_size =
      std::min(kChunkBytes, group_.settings().max_shm_chunk_bytes) / reducer.wire_bytes();
  std::vector<std::byte*> arrays(local_size);
  for (size_t i = 0; i < local_size; ++i) {
    const size_t owner = (group_.layout().local_index + i) % local_size;
    const Range owned =
        slice_of({0, by_local_index[0].total()}, local_size, owner, reducer.wire_bytes());
    std::atomic<uint64_t>& taken = group_.region().flags(static_cast<int>(owner)).chunks_taken;
    const size_t chunks = divide_up(owned.size(), chunk_size);
    while (taken.load(std::memory_order_relaxed) < chunks) {
      const Range chunk = chunk_of(owned, chunk_size, taken.fetch_add(1));
      by_local_index[0].visit(chunk, [&](const ScatterGatherList::Piece& piece) {
        for (size_t local_index = 0; local_index < local_size; ++local_index) {
          arrays[local_index] = by_local_index[local_index].output_at(chunk.begin + piece.position);
        }
        reduce_into_all(reducer, arrays, piece.count);
      });
    }
  }
  group_.sync_local();
}

}  // namespace hvd
