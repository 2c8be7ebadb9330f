#include "runtime/collectives/node_reduction.h"

#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"

namespace hvd {

using Piece = Pieces::Piece;

WindowReduction::WindowReduction(Team& team, const Reducer& reducer, const Pieces& data,
                                 std::span<const Pieces> by_place)
    : team_(team),
      reducer_(reducer),
      data_(data),
      by_place_(by_place),
      window_(team.claim_window()),
      places_(team.layout().local().size()),
      me_(static_cast<size_t>(team.layout().my_place)),
      wire_(reducer.wire_bytes()),
      chunk_size_(team.tuning().chunk_bytes / wire_),
      sources_(places_) {}

void WindowReduction::run() {
  if (places_ == 2 && reducer_.stores_verbatim()) return run_as_pair();
  const Share all{0, data_.total()};
  const size_t chunks = divide_up(all.size(), chunk_size_);
  // Where storing is a plain copy, a slice's owner writes its output as it reduces.
  const bool direct = reducer_.stores_verbatim();
  for (size_t beat = 0; beat < chunks + 2; ++beat) {
    if (beat < chunks) pack(chunk_of(all, chunk_size_, beat), beat);
    if (beat >= 1 && beat <= chunks) {
      reduce(chunk_of(all, chunk_size_, beat - 1), beat - 1, slot(places_, beat - 1), direct);
    }
    if (beat >= 2) unpack(chunk_of(all, chunk_size_, beat - 2), beat - 2, direct);
    if (beat <= chunks) team_.sync_local();
  }
}

// A result has one reader, so it can replace that reader's input in its slot. Each line then
// crosses between the cores twice instead of four times.
void WindowReduction::run_as_pair() {
  const Share all{0, data_.total()};
  const size_t chunks = divide_up(all.size(), chunk_size_);
  for (size_t beat = 0; beat < chunks + 2; ++beat) {
    const Share next = chunk_of(all, chunk_size_, beat);
    // Only whole chunks are sliced alike.
    if (beat >= 2 && next.size() == chunk_size_ && reducer_.loads_verbatim()) {
      take_and_pack(chunk_of(all, chunk_size_, beat - 2), next, beat);
    } else {
      if (beat >= 2) take(chunk_of(all, chunk_size_, beat - 2), beat);
      if (beat < chunks) pack(next, beat);
    }
    if (beat >= 1 && beat <= chunks) {
      reduce(chunk_of(all, chunk_size_, beat - 1), beat - 1, slot(1 - me_, beat - 1), true);
    }
    if (beat <= chunks) team_.sync_local();
  }
}

void WindowReduction::take(Share chunk, size_t beat) const {
  const Share theirs = slice_of(chunk, places_, 1 - me_, wire_);
  const std::byte* from = slot(me_, beat) + (theirs.begin - chunk.begin) * wire_;
  data_.visit(theirs, [&](const Piece& piece) {
    take_bytes(piece.output, from + piece.position * wire_, piece.count * wire_);
  });
}

void WindowReduction::take_and_pack(Share done, Share next, size_t beat) const {
  const Share theirs = slice_of(done, places_, 1 - me_, wire_);
  data_.visit(theirs, [&](const Piece& taken) {
    // The two chunks may be cut into pieces at different places.
    const size_t first = theirs.begin - done.begin + taken.position;
    data_.visit({next.begin + first, next.begin + first + taken.count}, [&](const Piece& packed) {
      refill_bytes(taken.output + packed.position * wire_,
                   slot(me_, beat) + (first + packed.position) * wire_, packed.input,
                   packed.count * wire_);
    });
  });
}

void WindowReduction::collect(Share range, std::byte* to) {
  if (!by_place_.empty()) {
    reduce(range, 0, to, false);
    return team_.sync_local();
  }
  const size_t chunks = divide_up(range.size(), chunk_size_);
  for (size_t beat = 0; beat <= chunks; ++beat) {
    if (beat < chunks) pack(chunk_of(range, chunk_size_, beat), beat);
    if (beat >= 1) {
      reduce(chunk_of(range, chunk_size_, beat - 1), beat - 1,
             to + (beat - 1) * chunk_size_ * wire_, false);
    }
    team_.sync_local();
  }
}

template <typename Act>
void WindowReduction::around_my_slice(Share chunk, bool skip_mine, Act act) const {
  if (!skip_mine) return act(chunk);
  const Share mine = my_slice(chunk);
  act(Share{chunk.begin, mine.begin});
  act(Share{mine.end, chunk.end});
}

void WindowReduction::pack(Share chunk, size_t beat) const {
  around_my_slice(chunk, reducer_.loads_verbatim(), [&](Share part) {
    std::byte* to = slot(me_, beat) + (part.begin - chunk.begin) * wire_;
    data_.visit(part, [&](const Piece& piece) {
      reducer_.load(to + piece.position * wire_, piece.input, piece.count);
    });
  });
}

void WindowReduction::reduce(Share chunk, size_t beat, std::byte* results, bool to_output_too) {
  const Share mine = my_slice(chunk);
  data_.visit(mine, [&](const Piece& piece) {
    const size_t position = mine.begin + piece.position;
    const size_t offset = (position - chunk.begin) * wire_;
    for (size_t place = 0; place < places_; ++place) {
      sources_[place] =
          by_place_.empty() ? slot(place, beat) + offset : by_place_[place].output_at(position);
    }
    if (reducer_.loads_verbatim()) sources_[me_] = piece.input;
    reducer_.combine(results + offset, to_output_too ? piece.output : nullptr, sources_,
                     piece.count);
  });
}

void WindowReduction::unpack(Share chunk, size_t beat, bool skip_mine) const {
  around_my_slice(chunk, skip_mine, [&](Share part) {
    const std::byte* from = slot(places_, beat) + (part.begin - chunk.begin) * wire_;
    data_.visit(part, [&](const Piece& piece) {
      reducer_.store(piece.output, from + piece.position * wire_, piece.count);
    });
  });
}

void scatter_through_window(Team& team, const Reducer& reducer, std::span<const Pieces> by_member) {
  const size_t places = by_member.size();
  const auto me = static_cast<size_t>(team.layout().me);
  const size_t wire = reducer.wire_bytes();
  size_t largest = 0;
  for (const Pieces& rows : by_member) largest = std::max(largest, rows.total());
  const Trays trays(team, largest * wire);
  const size_t tray_size = trays.bytes() / wire;
  std::vector<const std::byte*> sources(places);
  for (size_t beat = 0; beat < divide_up(largest, tray_size); ++beat) {
    const auto tray = [&](size_t from, size_t to, const Piece& piece) {
      return trays.at(from, to, beat) + piece.position * wire;
    };
    for (size_t to = 0; to < places; ++to) {
      if (to == me && reducer.loads_verbatim()) continue;
      by_member[to].visit_chunk(tray_size, beat, [&](const Piece& piece) {
        reducer.load(tray(me, to, piece), piece.input, piece.count);
      });
    }
    team.sync_local();
    by_member[me].visit_chunk(tray_size, beat, [&](const Piece& piece) {
      for (size_t from = 0; from < places; ++from) sources[from] = tray(from, me, piece);
      if (reducer.loads_verbatim()) sources[me] = piece.input;
      std::byte* total = reducer.stores_verbatim() ? piece.output : tray(me, me, piece);
      reducer.combine(total, nullptr, sources, piece.count);
      if (total != piece.output) reducer.store(piece.output, total, piece.count);
    });
  }
}

}  // namespace hvd
