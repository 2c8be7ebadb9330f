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

InPlaceReduction::InPlaceReduction(Team& team) : team_(team) {
  team_.segment().seat(team_.layout().my_place).chunks_taken.store(0, std::memory_order_relaxed);
}

void InPlaceReduction::run(const Reducer& reducer, std::span<const Pieces> by_place) {
  const size_t places = by_place.size();
  const size_t chunk_size =
      std::min(kChunkBytes, team_.settings().local_chunk_bytes) / reducer.wire_bytes();
  std::vector<std::byte*> arrays(places);
  for (size_t turn = 0; turn < places; ++turn) {
    const size_t owner = (team_.layout().my_place + turn) % places;
    const Share share = slice_of({0, by_place[0].total()}, places, owner, reducer.wire_bytes());
    std::atomic<uint64_t>& taken = team_.segment().seat(static_cast<int>(owner)).chunks_taken;
    const size_t chunks = divide_up(share.size(), chunk_size);
    while (taken.load(std::memory_order_relaxed) < chunks) {
      const Share chunk = chunk_of(share, chunk_size, taken.fetch_add(1));
      by_place[0].visit(chunk, [&](const Pieces::Piece& piece) {
        for (size_t place = 0; place < places; ++place) {
          arrays[place] = by_place[place].output_at(chunk.begin + piece.position);
        }
        reduce_into_all(reducer, arrays, piece.count);
      });
    }
  }
  team_.sync_local();
}

}  // namespace hvd
