#include "runtime/collectives/node_reduction.h"

#include "runtime/collectives/pairwise_buffers.h"
#include "runtime/kernels/copy.h"

namespace hvd {

void NodeReduction::run() {
  const Range all{0, data_.total()};
  const size_t chunks = divide_up(all.size(), chunk_size_);
  // Where storing is a plain copy, a slice's owner writes its output as it reduces.
  const bool direct = reducer_.stores_verbatim();
  for (size_t step = 0; step < chunks + 2; ++step) {
    if (step < chunks) pack(chunk_of(all, chunk_size_, step), step);
    if (step >= 1 && step <= chunks) {
      reduce(chunk_of(all, chunk_size_, step - 1), step - 1, slot(local_size_, step - 1), direct);
    }
    if (step >= 2) unpack(chunk_of(all, chunk_size_, step - 2), step - 2, direct);
    if (step <= chunks) peers_.local.barrier();
  }
}

// A result has one reader, so it can replace that reader's input in its slot. Each line then
// crosses between the cores twice instead of four times.
void NodeReduction::run_as_pair() {
  const Range all{0, data_.total()};
  const size_t chunks = divide_up(all.size(), chunk_size_);
  for (size_t step = 0; step < chunks + 2; ++step) {
    const Range next = chunk_of(all, chunk_size_, step);
    // Only whole chunks are sliced alike.
    if (step >= 2 && next.size() == chunk_size_ && reducer_.loads_verbatim()) {
      take_and_pack(chunk_of(all, chunk_size_, step - 2), next, step);
    } else {
      if (step >= 2) take(chunk_of(all, chunk_size_, step - 2), step);
      if (step < chunks) pack(next, step);
    }
    if (step >= 1 && step <= chunks) {
      reduce(chunk_of(all, chunk_size_, step - 1), step - 1, slot(1 - me_, step - 1), true);
    }
    if (step <= chunks) peers_.local.barrier();
  }
}

void NodeReduction::take(Range chunk, size_t step) const {
  const Range theirs = slice_of(chunk, local_size_, 1 - me_, wire_);
  const std::byte* from = slot(me_, step) + (theirs.begin - chunk.begin) * wire_;
  data_.visit(theirs, [&](const Piece& piece) {
    take_bytes(piece.output, from + piece.position * wire_, piece.count * wire_);
  });
}

void NodeReduction::take_and_pack(Range done, Range next, size_t step) const {
  const Range theirs = slice_of(done, local_size_, 1 - me_, wire_);
  data_.visit(theirs, [&](const Piece& taken) {
    // The two chunks may be cut into pieces at different places.
    const size_t first = theirs.begin - done.begin + taken.position;
    data_.visit({next.begin + first, next.begin + first + taken.count}, [&](const Piece& packed) {
      refill_bytes(taken.output + packed.position * wire_,
                   slot(me_, step) + (first + packed.position) * wire_, packed.input,
                   packed.count * wire_);
    });
  });
}

void NodeReduction::collect(Range range, std::byte* to) {
  if (!mapped_.empty()) {
    reduce(range, 0, to, false);
    return peers_.local.barrier();
  }
  const size_t chunks = divide_up(range.size(), chunk_size_);
  for (size_t step = 0; step <= chunks; ++step) {
    if (step < chunks) pack(chunk_of(range, chunk_size_, step), step);
    if (step >= 1) {
      reduce(chunk_of(range, chunk_size_, step - 1), step - 1,
             to + (step - 1) * chunk_size_ * wire_, false);
    }
    peers_.local.barrier();
  }
}

template <typename Act>
void NodeReduction::around_my_slice(Range chunk, bool skip_mine, Act act) const {
  if (!skip_mine) return act(chunk);
  const Range mine = my_slice(chunk);
  act(Range{chunk.begin, mine.begin});
  act(Range{mine.end, chunk.end});
}

void NodeReduction::pack(Range chunk, size_t step) const {
  around_my_slice(chunk, reducer_.loads_verbatim(), [&](Range part) {
    std::byte* to = slot(me_, step) + (part.begin - chunk.begin) * wire_;
    data_.visit(part, [&](const Piece& piece) {
      reducer_.load(to + piece.position * wire_, piece.input, piece.count);
    });
  });
}

void NodeReduction::reduce(Range chunk, size_t step, std::byte* results, bool to_output_too) {
  const Range mine = my_slice(chunk);
  data_.visit(mine, [&](const Piece& piece) {
    const size_t position = mine.begin + piece.position;
    const size_t offset = (position - chunk.begin) * wire_;
    for (size_t i = 0; i < local_size_; ++i) {
      sources_[i] = mapped_.empty() ? slot(i, step) + offset : mapped_[i].output_at(position);
    }
    if (reducer_.loads_verbatim()) sources_[me_] = piece.input;
    reducer_.combine(results + offset, to_output_too ? piece.output : nullptr, sources_,
                     piece.count);
  });
}

void NodeReduction::unpack(Range chunk, size_t step, bool skip_mine) const {
  around_my_slice(chunk, skip_mine, [&](Range part) {
    const std::byte* from = slot(local_size_, step) + (part.begin - chunk.begin) * wire_;
    data_.visit(part, [&](const Piece& piece) {
      reducer_.store(piece.output, from + piece.position * wire_, piece.count);
    });
  });
}

void allreduce_staged(const CollectiveCall& call, const CallShape& /*shape*/) {
  NodeReduction(call, call.lists[0]).run();
}

void allreduce_two_ranks(const CollectiveCall& call, const CallShape& /*shape*/) {
  NodeReduction(call, call.lists[0]).run_as_pair();
}

// Each rank sends every other its rows, and reduces only its own.
void reducescatter_pairwise(const CollectiveCall& call, const CallShape& /*shape*/) {
  Peers& peers = call.peers;
  const Reducer& reducer = *call.reducer;
  const std::span<const SgList> by_member = call.lists;
  const size_t local_size = by_member.size();
  const auto me = static_cast<size_t>(peers.layout.group_rank);
  const size_t wire = reducer.wire_bytes();
  size_t largest = 0;
  for (const SgList& rows : by_member) largest = std::max(largest, rows.total());
  const PairwiseBuffers buffers(peers, largest * wire);
  const size_t buffer_size = buffers.bytes() / wire;
  std::vector<const std::byte*> sources(local_size);
  for (size_t step = 0; step < divide_up(largest, buffer_size); ++step) {
    const auto buffer = [&](size_t from, size_t to, const Piece& piece) {
      return buffers.at(from, to, step) + piece.position * wire;
    };
    for (size_t to = 0; to < local_size; ++to) {
      if (to == me && reducer.loads_verbatim()) continue;
      by_member[to].visit_chunk(buffer_size, step, [&](const Piece& piece) {
        reducer.load(buffer(me, to, piece), piece.input, piece.count);
      });
    }
    peers.local.barrier();
    by_member[me].visit_chunk(buffer_size, step, [&](const Piece& piece) {
      for (size_t from = 0; from < local_size; ++from) sources[from] = buffer(from, me, piece);
      if (reducer.loads_verbatim()) sources[me] = piece.input;
      std::byte* total = reducer.stores_verbatim() ? piece.output : buffer(me, me, piece);
      reducer.combine(total, nullptr, sources, piece.count);
      if (total != piece.output) reducer.store(piece.output, total, piece.count);
    });
  }
}

}  // namespace hvd
