#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "runtime/base/types.h"

namespace hvd {

constexpr size_t divide_up(size_t total, size_t part) {
  return (total + part - 1) / part;
}

// Returns chunk `index` of `range`, cut into chunks of `size`; empty beyond its end.
constexpr Range chunk_of(Range range, size_t size, size_t index) {
  const size_t begin = std::min(range.end, range.begin + index * size);
  return {begin, std::min(range.end, begin + size)};
}

// Cuts `range` into `parts` on cache lines, so that no two ranks write to one, and returns a part.
constexpr Range slice_of(Range range, size_t parts, size_t index, size_t element_bytes) {
  const size_t line = kLineBytes / element_bytes;
  return chunk_of(range, divide_up(divide_up(range.size(), line), parts) * line, index);
}

// A contiguous part of an SgList.
struct Piece {
  const std::byte* input;
  std::byte* output;  // Null if this rank does not want that part of the result.
  size_t count;
  size_t position;  // Of its first element: in the whole list, or in the range being visited.
};

// A scatter-gather list: several tensors seen as one array. This is how operations fuse without a
// fusion buffer.
class SgList {
 public:
  explicit SgList(size_t element_bytes = 1) : element_bytes_(element_bytes) {}

  void append(const void* input, void* output, size_t count) {
    if (count == 0) return;
    pieces_.push_back(
        {static_cast<const std::byte*>(input), static_cast<std::byte*>(output), count, total_});
    total_ += count;
  }

  void append(const SgList& other, Range range) {
    other.visit(range, [&](const Piece& piece) { append(piece.input, piece.output, piece.count); });
  }
  // Empties the list, and keeps its capacity.
  void reset(size_t element_bytes) {
    element_bytes_ = element_bytes;
    pieces_.clear();
    total_ = 0;
  }

  [[nodiscard]] size_t element_bytes() const { return element_bytes_; }
  [[nodiscard]] size_t total() const { return total_; }

  [[nodiscard]] std::byte* output_at(size_t position) const {
    const Piece& piece = *piece_at(position);
    return piece.output + (position - piece.position) * element_bytes_;
  }

  // Calls `visit` with the part of each piece that lies in `range`.
  template <typename Visit>
  void visit(Range range, Visit visit) const {
    if (range.size() == 0) return;
    auto piece = piece_at(range.begin);
    for (size_t at = range.begin; at < range.end; ++piece) {
      const size_t skipped = (at - piece->position) * element_bytes_;
      const size_t count = std::min(range.end, piece->position + piece->count) - at;
      visit(Piece{piece->input != nullptr ? piece->input + skipped : nullptr,
                  piece->output != nullptr ? piece->output + skipped : nullptr, count,
                  at - range.begin});
      at += count;
    }
  }

  // Does the same for chunk `index` of the whole array, cut into chunks of `size`.
  template <typename Visit>
  void visit_chunk(size_t size, size_t index, Visit act) const {
    visit(chunk_of({0, total_}, size, index), act);
  }

 private:
  [[nodiscard]] std::vector<Piece>::const_iterator piece_at(size_t position) const {
    return std::ranges::upper_bound(pieces_, position, {}, &Piece::position) - 1;
  }

  size_t element_bytes_;
  std::vector<Piece> pieces_;
  size_t total_ = 0;
};

}  // namespace hvd
