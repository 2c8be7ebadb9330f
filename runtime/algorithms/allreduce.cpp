// Data goes through shared memory in chunks that stay in cache. A chunk is cut into one slice for
// each local member. Every member packs the slices that others own into its slot, reduces its own
// slice from all the slots, and unpacks the others' results. In one beat it packs chunk t, reduces
// t - 1 and unpacks t - 2, so with two sets of buffers a chunk costs one barrier.
//
// With several nodes the reduced slices are collected instead, a network chunk at a time. The first
// few members of each node each take a share of it across the network, and then all unpack it.
#include "runtime/algorithms/allreduce.h"

#include "runtime/algorithms/in_place.h"
#include "runtime/algorithms/node_tree.h"
#include "runtime/kernels/float_mode.h"

namespace hvd {
namespace {

// One TCP stream cannot fill a fast link, but a stream is not worth its latency for less than this.
constexpr size_t kMaxLanes = 4;
constexpr size_t kBytesPerLane = size_t{256} << 10;

using Piece = Pieces::Piece;

class Pipeline {
 public:
  Pipeline(Team& team, const Reducer& reducer, const Pieces& data,
           std::vector<const std::byte*>& sources)
      : team_(team),
        reducer_(reducer),
        data_(data),
        sources_(sources),
        window_(team.claim_window()),
        places_(team.layout().local().size()),
        me_(static_cast<size_t>(team.layout().my_place)),
        wire_(reducer.wire_bytes()),
        chunk_bytes_(team.settings().local_chunk_bytes),
        chunk_size_(chunk_bytes_ / wire_) {
    sources_.resize(places_);
  }

  void run_on_one_node() {
    const Share all{0, data_.total()};
    const size_t chunks = divide_up(all.size(), chunk_size_);
    // Where storing is a plain copy, a slice's owner writes its output as it reduces.
    const bool direct = reducer_.stores_verbatim();
    for (size_t beat = 0; beat < chunks + 2; ++beat) {
      if (beat < chunks) pack(chunk_of(all, chunk_size_, beat), beat);
      if (beat >= 1 && beat <= chunks) {
        reduce(chunk_of(all, chunk_size_, beat - 1), beat - 1, slot(places_, beat - 1), direct);
      }
      if (beat >= 2) {
        const Share chunk = chunk_of(all, chunk_size_, beat - 2);
        around_my_slice(chunk, direct, [&](Share part) {
          unpack(part, slot(places_, beat) + (part.begin - chunk.begin) * wire_);
        });
      }
      if (beat <= chunks) team_.sync_local();
    }
  }

  void run_across_nodes(std::vector<std::byte>& scratch) {
    // The first write to it follows a barrier, which all reach after unpacking the last block.
    std::byte* collected = slot(places_ + 1, 0);
    const Share all{0, data_.total()};
    const size_t block_size = team_.settings().network_chunk_bytes / wire_;
    size_t most_lanes = kMaxLanes;
    for (const auto& node : team_.layout().members) most_lanes = std::min(most_lanes, node.size());

    for (size_t index = 0; index < divide_up(all.size(), block_size); ++index) {
      const Share block = chunk_of(all, block_size, index);
      const size_t chunks = divide_up(block.size(), chunk_size_);
      for (size_t beat = 0; beat <= chunks; ++beat) {
        if (beat < chunks) pack(chunk_of(block, chunk_size_, beat), beat);
        if (beat >= 1) {
          reduce(chunk_of(block, chunk_size_, beat - 1), beat - 1,
                 collected + (beat - 1) * chunk_size_ * wire_, false);
        }
        team_.sync_local();
      }
      const size_t lanes = std::min(most_lanes, divide_up(block.size() * wire_, kBytesPerLane));
      if (me_ < lanes) {
        const Share mine = share_of(block.size(), lanes, me_);
        reduce_across_nodes(team_, reducer_, collected + mine.begin * wire_, mine.size(), scratch);
      }
      team_.sync_local();
      unpack(block, collected);
    }
  }

 private:
  // Slots 0 to places_ - 1 hold inputs, and the next one results. Each mirrors a chunk.
  [[nodiscard]] std::byte* slot(size_t place, size_t beat) const {
    return window_ + (2 * place + beat % 2) * chunk_bytes_;
  }

  [[nodiscard]] Share my_slice(Share chunk) const { return slice_of(chunk, places_, me_, wire_); }

  template <typename Act>
  void around_my_slice(Share chunk, bool skip_mine, Act act) const {
    if (!skip_mine) return act(chunk);
    const Share mine = my_slice(chunk);
    act(Share{chunk.begin, mine.begin});
    act(Share{mine.end, chunk.end});
  }

  void pack(Share chunk, size_t beat) const {
    around_my_slice(chunk, reducer_.loads_verbatim(), [&](Share part) {
      std::byte* to = slot(me_, beat) + (part.begin - chunk.begin) * wire_;
      data_.visit(part, [&](const Piece& piece) {
        reducer_.load(to + piece.position * wire_, piece.input, piece.count);
      });
    });
  }

  void reduce(Share chunk, size_t beat, std::byte* results, bool to_output_too) {
    const Share mine = my_slice(chunk);
    data_.visit(mine, [&](const Piece& piece) {
      const size_t offset = (mine.begin - chunk.begin + piece.position) * wire_;
      for (size_t place = 0; place < places_; ++place) sources_[place] = slot(place, beat) + offset;
      if (reducer_.loads_verbatim()) sources_[me_] = piece.input;
      reducer_.combine(results + offset, to_output_too ? piece.output : nullptr, sources_,
                       piece.count);
    });
  }

  void unpack(Share part, const std::byte* from) const {
    data_.visit(part, [&](const Piece& piece) {
      if (piece.output == nullptr) return;
      reducer_.store(piece.output, from + piece.position * wire_, piece.count);
    });
  }

  Team& team_;
  const Reducer& reducer_;
  const Pieces& data_;
  std::vector<const std::byte*>& sources_;
  std::byte* window_;
  size_t places_, me_, wire_, chunk_bytes_, chunk_size_;
};

}  // namespace

void Allreduce::run(const Formula& formula, const Pieces& data) {
  if (data.total() == 0) return;
  const DefaultFloatMode float_mode;
  const Reducer reducer = reducer_for(formula);
  Pipeline pipeline(team_, reducer, data, sources_);
  if (team_.layout().nodes() == 1) {
    pipeline.run_on_one_node();
  } else {
    pipeline.run_across_nodes(scratch_);
  }
}

void Allreduce::run(const Formula& formula, std::span<const Resident> tensors) {
  try {
    if (!run_in_place(formula, tensors)) {
      Pieces data(size_of(formula.dtype));
      for (const Resident& tensor : tensors) data.append(tensor.data, tensor.data, tensor.count);
      run(formula, data);
    }
  } catch (...) {
    for (const Resident& tensor : tensors) tensor.block->withdraw();
    throw;
  }
}

bool Allreduce::run_in_place(const Formula& formula, std::span<const Resident> tensors) {
  const Layout& layout = team_.layout();
  if (layout.nodes() > 1 || layout.local_size() == 1) return false;
  InPlaceReduction reduction(team_);
  const std::vector<Pieces> by_place = peer_memory_.locate(tensors, size_of(formula.dtype));
  if (by_place.empty()) return false;
  const DefaultFloatMode float_mode;
  reduction.run(reducer_for(formula), by_place);
  team_.window_is_free();
  for (const Resident& tensor : tensors) {
    if (tensor.block->is_shared()) continue;
    fail(ErrorKind::aborted, "its shared memory was in an operation of another set that failed");
  }
  return true;
}

void Allreduce::run_locally(const Reducer& reducer, std::span<const std::byte* const> by_member,
                            std::byte* output, size_t count) {
  if (count == 0) return;
  const DefaultFloatMode float_mode;
  const Layout& layout = team_.layout();
  if (layout.nodes() == 1 && reducer.stores_verbatim()) {
    return reducer.combine(output, nullptr, by_member, count);
  }
  const size_t bytes = count * reducer.wire_bytes();
  if (scratch_.size() < layout.members.size() * bytes)
    scratch_.resize(layout.members.size() * bytes);
  std::vector<std::byte*> by_node;
  by_node.reserve(layout.members.size());
  for (const std::vector<int>& members : layout.members) {
    sources_.clear();
    for (const int member : members) sources_.push_back(by_member[member]);
    by_node.push_back(scratch_.data() + by_node.size() * bytes);
    reducer.combine(by_node.back(), nullptr, sources_, count);
  }
  reduce_like_nodes(reducer, by_node, count);
  reducer.store(output, by_node[0], count);
}

}  // namespace hvd
