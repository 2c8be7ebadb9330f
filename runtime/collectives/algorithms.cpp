#include "runtime/collectives/algorithms.h"

#include "common/error.h"
#include "runtime/kernels/float_mode.h"

namespace hvd {
namespace {

// Up to here the extra exchanges of Rabenseifner's algorithm cost more than the work that it saves.
constexpr size_t kSmallBytes = size_t{64} << 10;

struct Row {
  OpKind collective;
  Algorithm algorithm;
  bool (*applies)(CallShape) = [](CallShape) { return true; };
};

// The first row that applies is taken. The smallest allreduces never get here, because they travel
// with the round that negotiates them.
// clang-format off
constexpr Row kTable[] = {
  {OpKind::allreduce, allreduce_recursive_doubling,
      [](CallShape s) { return s.nodes > 1 && s.bytes <= kSmallBytes; }},
  {OpKind::allreduce, allreduce_rabenseifner, [](CallShape s) { return s.nodes > 1; }},
  {OpKind::allreduce, allreduce_direct, [](CallShape s) { return s.is_mapped; }},
  {OpKind::allreduce, allreduce_two_ranks,
      [](CallShape s) { return s.ranks == 2 && s.stores_verbatim; }},
  {OpKind::allreduce, allreduce_staged},
  {OpKind::reducescatter, reducescatter_recursive_halving, [](CallShape s) { return s.nodes > 1; }},
  {OpKind::reducescatter, reducescatter_pairwise},
  {OpKind::allgather, allgather_two_ranks,
      [](CallShape s) { return s.nodes == 1 && s.ranks == 2 && s.contributors == 2; }},
  {OpKind::allgather, allgather_staged},
};
// clang-format on

}  // namespace

Algorithm choose_algorithm(OpKind collective, const CallShape& shape) {
  for (const Row& row : kTable) {
    if (row.collective == collective && row.applies(shape)) return row.algorithm;
  }
  fail(ErrorKind::system, "there is no algorithm for ", name_of(collective));
}

void run_collective(OpKind collective, const CollectiveCall& call) {
  CallShape shape{.ranks = call.peers.layout.size(),
                  .nodes = call.peers.layout.nodes(),
                  .is_mapped = !call.mapped.empty(),
                  .stores_verbatim = call.reducer == nullptr || call.reducer->stores_verbatim()};
  for (const SgList& list : call.lists) {
    shape.bytes += list.total() * (call.reducer != nullptr ? call.reducer->wire_bytes() : 1);
    shape.contributors += list.total() > 0 ? 1 : 0;
  }
  if (shape.bytes == 0) return;
  const DefaultFloatMode float_mode;
  choose_algorithm(collective, shape)(call, shape);
}

}  // namespace hvd
