#include "runtime/api/overlap.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

namespace hvd {
namespace {

struct AddressRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_written = false;
  size_t tensor = 0;

  [[nodiscard]] int length_class() const { return static_cast<int>(std::bit_width(end - begin)); }
};

void for_each_range(const Operation& op, const auto& visit) {
  for (size_t i = 0; i < op.extents.size(); ++i) {
    const auto& [input, input_bytes, output, output_bytes] = op.extents[i];
    if (output_bytes > 0) visit(AddressRange{output, output + output_bytes, true, i});
    if (input_bytes > 0 && input != output)
      visit(AddressRange{input, input + input_bytes, false, i});
  }
}

bool repeats(const Operation& op, size_t a, size_t b) {
  return works_in_place(op.request.kind) && op.extents[a] == op.extents[b] &&
         op.request.tensors[a].dtype == op.request.tensors[b].dtype;
}

// Such broadcasts write the same bytes to the same place.
bool are_alike_broadcasts(const Operation& a, const Operation& b) {
  return a.request.kind == OpKind::broadcast && b.request.kind == OpKind::broadcast &&
         a.request.root_rank == b.request.root_rank && a.extents == b.extents;
}

}  // namespace

void separate_repeats(Operation& op) {
  std::vector<AddressRange> ranges;
  ranges.reserve(op.extents.size());
  for_each_range(op, [&](const AddressRange& range) { ranges.push_back(range); });
  std::ranges::stable_sort(ranges, {}, &AddressRange::begin);
  // Of the ranges so far, these are the written one and the read one that reach furthest.
  AddressRange written;
  AddressRange read;
  for (const AddressRange& range : ranges) {
    const bool hits_written = range.begin < written.end;
    if (hits_written && range.is_written && repeats(op, written.tensor, range.tensor)) {
      op.buffers[range.tensor].is_repeat = true;
    } else if (hits_written || (range.is_written && range.begin < read.end)) {
      const auto [first, second] =
          std::minmax(range.tensor, (hits_written ? written : read).tensor);
      fail(ErrorKind::invalid_argument, "tensors ", first + 1, " and ", second + 1, " of '",
           op.request.name, "' overlap in memory that receives a result, without being the same ",
           "tensor. Pass one of them, or use the form that is not in place");
    }
    AddressRange& furthest = range.is_written ? written : read;
    if (range.end > furthest.end) furthest = range;
  }
  // Other ranks may not have the repeat, and need this rank's part of both tensors.
  for (size_t i = 0; i < op.buffers.size() && !op.request.on_device; ++i) {
    Buffer& buffer = op.buffers[i];
    if (!buffer.is_repeat) continue;
    const Extent& extent = op.extents[i];
    buffer.give_storage(extent.output_bytes);
    if (extent.input_bytes > 0) std::memcpy(buffer.output, buffer.input, extent.input_bytes);
    buffer.input = buffer.output;
  }
}

void BuffersInUse::check_each(const Operation& op) {
  const std::lock_guard lock(mutex_);
  for_each_range(op, [&](const AddressRange& range) {
    for (const auto& [length_class, uses] : uses_) {
      const uintptr_t longest = uintptr_t{1} << length_class;
      for (auto use = uses.lower_bound(range.begin - std::min(range.begin, longest));
           use != uses.end() && use->first < range.end; ++use) {
        const auto& [end, is_written, other] = use->second;
        if (end <= range.begin || !(is_written || range.is_written)) continue;
        if (are_alike_broadcasts(op, *other)) continue;
        fail(ErrorKind::invalid_argument, "'", op.request.name, "' shares memory with '",
             other->request.name, "', which is still in flight, and one of them writes to it. ",
             "Wait for that one first, or submit both tensors as one group");
      }
    }
  });
}

void BuffersInUse::add(const Operation& op) {
  const std::lock_guard lock(mutex_);
  for_each_range(op, [&](const AddressRange& range) {
    uses_[range.length_class()].emplace(range.begin, Use{range.end, range.is_written, &op});
    ++count_;
  });
}

void BuffersInUse::remove(const Operation& op) {
  const std::lock_guard lock(mutex_);
  for_each_range(op, [&](const AddressRange& range) {
    auto& uses = uses_[range.length_class()];
    const auto [first, last] = uses.equal_range(range.begin);
    const auto own = std::find_if(first, last, [&](auto& use) { return use.second.op == &op; });
    if (own == last) return;
    uses.erase(own);
    --count_;
  });
}

void BuffersInUse::clear() {
  const std::lock_guard lock(mutex_);
  uses_.clear();
  count_ = 0;
}

}  // namespace hvd
