// Each member takes one slice of everyone's data and walks the whole tree on it, in double. Only
// the dot products need the other slices: one small allreduce for each level. So the data crosses
// the network twice, whatever the number of members.

#include <cfloat>
#include <cmath>
#include <cstring>

#include "runtime/collectives/reductions.h"
#include "runtime/kernels/float_mode.h"

namespace hvd {
namespace {

using Values = std::vector<double>;

// Returns every member's values in this member's slice.
std::vector<Values> collect_slices(Peers& peers, const ReduceSpec& spec, const SgList& data) {
  const size_t members = peers.layout.ranks.size();
  const size_t width = size_of(spec.dtype);
  const size_t count = part_of(data.total(), members, peers.layout.group_rank).size();
  std::vector<std::byte> flat(data.total() * width);
  data.visit({0, data.total()}, [&](const Piece& piece) {
    std::memcpy(&flat[piece.position * width], piece.input, piece.count * width);
  });
  std::vector<std::byte> received(members * count * width);
  const AlltoallSizes sizes{
      .to = [&](size_t i) { return part_of(data.total(), members, i).size() * width; },
      .from = [&](size_t) { return count * width; },
      .largest = divide_up(data.total(), members) * width};
  alltoall(peers, sizes, flat.data(), received.data());

  std::vector<Values> slices(members, Values(count));
  for (size_t i = 0; i < members; ++i) {
    widen_floats(slices[i].data(), received.data() + i * count * width, count, spec.dtype);
    for (double& value : slices[i]) value *= spec.prescale;
  }
  return slices;
}

std::vector<Values> node_means(const Layout& layout, const std::vector<Values>& slices) {
  std::vector<Values> means;
  for (const std::vector<int>& members : layout.members) {
    Values& mean = means.emplace_back(slices[0].size());
    for (const int group_rank : members) {
      for (size_t i = 0; i < mean.size(); ++i) mean[i] += slices[group_rank][i];
    }
    for (double& value : mean) value /= static_cast<double>(members.size());
  }
  return means;
}

struct Products {
  double ab, aa, bb;
};

double coefficient(double dot, double squared_norm) {
  return squared_norm < std::sqrt(DBL_MIN) ? 1 : 1 - dot / (2 * squared_norm);
}

// Replaces each pair of operands with its Adasum. `parts` says where each tensor lies in the slice.
void combine_level(Reductions& reductions, std::vector<Values>& operands,
                   const std::vector<Range>& parts) {
  const size_t pairs = operands.size() / 2;
  std::vector<Products> products(pairs * parts.size());
  const auto each_part = [&](auto act) {
    for (size_t i = 0; i < products.size(); ++i) {
      const size_t pair = i / parts.size();
      act(operands[2 * pair], operands[2 * pair + 1], parts[i % parts.size()], products[i]);
    }
  };

  each_part([](const Values& a, const Values& b, Range part, Products& sums) {
    for (size_t i = part.begin; i < part.end; ++i) {
      sums = {sums.ab + a[i] * b[i], sums.aa + a[i] * a[i], sums.bb + b[i] * b[i]};
    }
  });
  SgList shared(sizeof(double));
  shared.append(products.data(), products.data(), 3 * products.size());
  reductions.allreduce({DType::float64, ReduceOp::sum}, shared);
  each_part([](Values& a, const Values& b, Range part, const Products& sums) {
    const double of_a = coefficient(sums.ab, sums.aa);
    const double of_b = coefficient(sums.ab, sums.bb);
    for (size_t i = part.begin; i < part.end; ++i) a[i] = of_a * a[i] + of_b * b[i];
  });

  const size_t left = operands.size() - pairs;
  for (size_t i = 1; i < left; ++i) operands[i] = std::move(operands[2 * i]);
  operands.resize(left);
}

void publish(Peers& peers, DType dtype, const SgList& data, const Values& mine) {
  const size_t members = peers.layout.ranks.size();
  const size_t width = size_of(dtype);
  std::vector<std::byte> narrowed(mine.size() * width);
  narrow_floats(narrowed.data(), mine.data(), mine.size(), dtype);
  std::vector<SgList> by_member(members);
  for (size_t i = 0; i < members; ++i) {
    const bool own = static_cast<int>(i) == peers.layout.group_rank;
    data.visit(part_of(data.total(), members, i), [&](const Piece& piece) {
      by_member[i].append(own ? &narrowed[piece.position * width] : nullptr, piece.output,
                          piece.count * width);
    });
  }
  run_collective(OpKind::allgather, {peers, by_member});
}

}  // namespace

void adasum(Peers& peers, Reductions& reductions, const ReduceSpec& spec,
            std::span<const Piece> tensors, bool average_nodes_first) {
  const DefaultFloatMode float_mode;
  const Layout& layout = peers.layout;
  SgList data(size_of(spec.dtype));
  std::vector<Range> parts;
  for (const Piece& tensor : tensors) {
    parts.push_back({data.total(), data.total() + tensor.count});
    data.append(tensor.input, tensor.output, tensor.count);
  }
  const Range slice = part_of(data.total(), layout.ranks.size(), layout.group_rank);
  const auto within_slice = [&](size_t at) {
    return std::clamp(at, slice.begin, slice.end) - slice.begin;
  };
  for (Range& part : parts) part = {within_slice(part.begin), within_slice(part.end)};

  std::vector<Values> operands = collect_slices(peers, spec, data);
  if (average_nodes_first) operands = node_means(layout, operands);
  while (operands.size() > 1) combine_level(reductions, operands, parts);
  for (double& value : operands[0]) value *= spec.postscale;
  publish(peers, spec.dtype, data, operands[0]);
}

}  // namespace hvd
