// The GPU path's pure parts, at sizes and rank counts that the stand-ins cannot reach.
#include "runtime/gpu/nccl/plan.h"

#include <deque>
#include <numeric>
#include <random>
#include <tuple>

#include "runtime/gpu/launch_queue.h"
#include "tests/unit/catch.h"

using namespace hvd;
using namespace hvd::gpu;

namespace {

// Addresses that are never read.
std::byte* address(size_t index) {
  return reinterpret_cast<std::byte*>((index + 1) << 44);
}

// What every member must agree on, for each call of each group.
using Signature = std::tuple<NcclCall::Function, size_t, int, NcclType, NcclReduction>;

struct CallLog final : PlanRunner {
  std::vector<std::vector<Signature>> groups;
  std::vector<Copy> copies;
  size_t largest_workspace = 0;
  size_t temporaries = 0;

  std::byte* workspace(size_t bytes) override {
    largest_workspace = std::max(largest_workspace, bytes);
    return address(0);
  }
  std::byte* temporary(size_t /*bytes*/) override {
    ++temporaries;
    return address(1);
  }
  void run(PlanStep step) override {
    copies.insert(copies.end(), step.before.begin(), step.before.end());
    for (const std::vector<NcclCall>& group : step.groups) {
      groups.emplace_back();
      for (const NcclCall& call : group) {
        groups.back().emplace_back(call.function, call.count, call.group_rank, call.type,
                                   call.reduction);
      }
    }
  }
};

// One round's operations, as one member sees them.
struct Round {
  int members;
  int me;
  std::deque<Operation> operations;
  std::vector<Tensor> tensors;

  Operation& add(OpKind kind, DType dtype, int64_t rows, bool joined = false) {
    Operation& op = operations.emplace_back();
    op.request.kind = kind;
    op.request.tensors = {{dtype, {rows}}};
    op.buffers.resize(1);
    // Members' tensors differ in their alignment.
    std::byte* const memory =
        joined ? nullptr : address(operations.size() + 1) + me * size_of(dtype);
    tensors.push_back({&op, 0, memory, memory});
    return op;
  }

  [[nodiscard]] CallLog plan(size_t fusion_bytes) const {
    Route route{.ranks = std::vector<int>(members), .my_group_rank = me};
    std::iota(route.ranks.begin(), route.ranks.end(), 0);
    route.capabilities.fusion_bytes = fusion_bytes;
    CallLog log;
    run_plan(route, tensors, log);
    return log;
  }
};

CallLog plan_random_round(unsigned seed, int members, int me, size_t fusion_bytes, bool averages) {
  std::mt19937 random(seed);
  const auto rows = [&] { return static_cast<int64_t>(random() % (1U << random() % 26)); };
  Round round{members, me};
  for (int i = 0; i < 60; ++i) {
    const auto kind = static_cast<OpKind>(random() % 4);
    const DType dtype = std::array{DType::uint8, DType::float16, DType::complex64}[random() % 3];
    Operation& op = round.add(kind, dtype, rows(), kind == OpKind::allreduce && me % 3 == 1);
    if (kind == OpKind::broadcast) op.request.root_rank = static_cast<int>(random() % 2);
    const bool reduces = kind == OpKind::allreduce || kind == OpKind::reducescatter;
    if (reduces && dtype != DType::uint8 && averages) op.request.reduce_op = ReduceOp::average;
    if (kind != OpKind::allgather) continue;
    for (int group_rank = 0; group_rank < members; ++group_rank)
      op.rows_by_member.push_back({rows() / 64});
    op.request.tensors[0].shape = op.rows_by_member[me];
  }
  return round.plan(fusion_bytes);
}

BatchPtr batch_of(uint64_t context_id) {
  return std::make_shared<Batch>(Batch{std::make_shared<Route>(Route{context_id})});
}

}  // namespace

TEST_CASE("all members plan the same groups of calls, within NCCL's and the workspace's limits") {
  for (unsigned seed = 0; seed < 64; ++seed) {
    const bool averages = seed >= 40;
    const int members = std::array{2, 3, 8, 300}[seed % 4];
    const size_t fusion_bytes = std::array<size_t, 3>{0, 1 << 20, 64 << 20}[seed % 3];
    const CallLog first = plan_random_round(seed, members, 0, fusion_bytes, averages);
    REQUIRE(!first.groups.empty());
    CHECK(first.largest_workspace <= std::max<size_t>(fusion_bytes, averages ? 4 << 20 : 0));
    for (const auto& group : first.groups) CHECK(group.size() <= 128);
    for (const int me : {1, members - 1}) {
      CHECK((plan_random_round(seed, members, me, fusion_bytes, averages).groups == first.groups));
    }
  }
}

TEST_CASE("counts are not cut to 32 bits, and large tensors need no workspace") {
  constexpr int64_t kRows = (int64_t{1} << 33) + 4;
  Round round{4, 2};
  round.add(OpKind::allreduce, DType::complex64, kRows);
  round.add(OpKind::reducescatter, DType::float16, kRows);
  round.add(OpKind::broadcast, DType::int16, kRows);
  const CallLog log = round.plan(64 << 20);
  REQUIRE(log.groups.size() == 3);
  CHECK(std::get<size_t>(log.groups[0][0]) == 2 * kRows);
  CHECK(std::get<size_t>(log.groups[1][0]) == kRows / 4);
  CHECK(std::get<size_t>(log.groups[2][0]) == 2 * kRows);
  CHECK(log.largest_workspace == 0);
}

TEST_CASE("every place in the workspace is aligned for vectors") {
  for (const OpKind kind :
       {OpKind::allreduce, OpKind::broadcast, OpKind::allgather, OpKind::reducescatter}) {
    Round round{3, 0};
    for (int64_t rows = 1; rows < 20; ++rows) {
      round.add(kind, DType::float16, rows).rows_by_member = {{rows}, {1}, {rows + 2}};
    }
    const CallLog log = round.plan(1 << 20);
    REQUIRE(log.copies.size() >= round.tensors.size());
    for (const Copy& move : log.copies) CHECK(device_pointer(move.to) % 16 == 0);
  }
}

TEST_CASE("a reducescatter that is scaled first needs no more memory than the workspace") {
  constexpr int64_t kRows = (int64_t{1} << 33) + 1;
  Round round{3, 2};
  round.add(OpKind::reducescatter, DType::float16, kRows).request.reduce_op = ReduceOp::average;
  const CallLog log = round.plan(64 << 20);
  CHECK(log.temporaries == 0);
  CHECK(log.largest_workspace <= 64 << 20);
  size_t scaled = 0;
  for (const Copy& move : log.copies) scaled += move.bytes;
  CHECK(scaled == 2 * kRows);
}

TEST_CASE("batches run in the order of the grants, whichever comes first") {
  LaunchQueue queue;
  const BatchPtr first = batch_of(1);
  const BatchPtr second = batch_of(2);
  queue.deliver(second);
  CHECK(!queue.next());
  queue.grant(1);
  queue.grant(2);
  CHECK(!queue.next());
  queue.deliver(first);
  CHECK(queue.next() == first);
  queue.pop();
  CHECK(queue.next() == second);
  queue.pop();
  CHECK(!queue.has_grants());
}

TEST_CASE("at the end only what has both a grant and a batch is left") {
  LaunchQueue queue;
  const BatchPtr granted = batch_of(2);
  const BatchPtr surplus = batch_of(2);
  queue.grant(1);
  queue.grant(2);
  queue.deliver(granted);
  queue.deliver(surplus);
  CHECK(queue.take_ungranted() == std::vector{surplus});
  queue.drop_grants_without_batch();
  CHECK(queue.next() == granted);
  CHECK(queue.take_all() == std::vector{granted});
  CHECK(!queue.has_batches_of(2));
}
