#include <cfenv>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "tests/unit/runtime/placements.h"

using namespace hvd;
using namespace hvd::testing;

namespace {

std::vector<int32_t> counting(int32_t from, size_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), from);
  return values;
}

void append(std::vector<int32_t>& to, const std::vector<int32_t>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

// What frameworks do to their threads. POWER has no such mode.
void flush_to_zero() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

}  // namespace

TEST_CASE("every size sums in the one order that the placement fixes") {
  on_every_placement([](const Rank& me, const Placement& placement) {
    for (const size_t count : {0, 1, 7, 300, 5000, 20011}) {
      std::vector<float> values = noise(me.rank, count);
      me.submit(OpKind::allreduce, {in_place(values)}, options(nullptr)).finish();
      expect(values == sum_in_order(placement, count), "the ordered sum of ", count);
    }
  });
}

TEST_CASE("two ranks reduce a group of many chunks, wherever its tensors end") {
  const Placement placement{0, 0};
  const std::vector<size_t> counts{70'001, 3, 40'000, 300, 65'536, 1, 90'017, 130'000, 9'999};
  for (const Settings& settings : {Settings(), tiny_settings()}) {
    for (const float prescale : {1.0F, 0.5F}) {
      check_job(placement, settings, [&](const Rank& me) {
        std::vector<std::vector<float>> inputs(counts.size()), outputs(counts.size());
        std::vector<Tensor> group;
        for (size_t t = 0; t < counts.size(); ++t) {
          inputs[t] = outputs[t] = noise(me.rank, counts[t]);
          group.push_back(in_place(outputs[t]));
          if (t % 2 == 0) group.back().input = inputs[t].data();
        }
        hvd_options scaled = options("group");
        scaled.prescale = prescale;
        me.submit(OpKind::allreduce, group, scaled).finish();
        for (size_t t = 0; t < counts.size(); ++t) {
          std::vector<float> expected = sum_in_order(placement, counts[t]);
          for (float& value : expected) value *= prescale;
          expect(outputs[t] == expected, "the sum of tensor ", t);
          expect(inputs[t] == noise(me.rank, counts[t]), "the input as it was");
        }
      });
    }
  }
}

TEST_CASE("large tensors cross hosts in several channels and blocks") {
  const Placement placement{0, 0, 1, 1, 1, 2, 2};
  const size_t count = 700'001;
  const std::vector<float> expected = sum_in_order(placement, count);
  check_job(placement, Settings(), [&](const Rank& me) {
    std::vector<float> values = noise(me.rank, count);
    me.submit(OpKind::allreduce, {in_place(values)}, options("big")).finish();
    expect(values == expected, "the ordered sum");
  });
}

TEST_CASE("names match in any order and from any thread, and fusion changes no bit") {
  on_every_placement([](const Rank& me, const Placement& placement) {
    std::vector<size_t> order(40);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::minstd_rand(me.rank + 1));
    std::vector<std::vector<float>> values(order.size());
    std::vector<Pending> pending(order.size());
    const auto submit_every_other = [&](size_t first) {
      for (size_t i = first; i < order.size(); i += 2) {
        const size_t t = order[i];
        values[t] = noise(me.rank, t * t);
        pending[t] = me.submit(OpKind::allreduce, {in_place(values[t])}, options(cat(t).c_str()));
      }
    };
    std::jthread helper(submit_every_other, 1);
    submit_every_other(0);
    helper.join();
    for (const size_t t : order) {
      pending[t].finish();
      expect(values[t] == sum_in_order(placement, t * t), "the ordered sum of tensor ", t);
    }
  });
}

TEST_CASE("a group mixes dtypes, and its request may be longer than a mailbox") {
  on_every_placement([](const Rank& me, const Placement&) {
    std::vector<std::vector<int64_t>> integers(300, {INT64_MAX - me.rank, -1 - (me.rank & 1)});
    std::vector<double> reals{me.rank * 2.0};
    std::vector<Tensor> group{in_place(reals)};
    for (auto& tensor : integers) group.push_back(in_place(tensor));
    me.submit(OpKind::allreduce, group, options("group", HVD_AVERAGE)).finish();
    expect(std::abs(reals[0] - (me.size - 1)) < 1e-12, "the mean of doubles");
    for (const auto& tensor : integers) {
      expect(tensor[0] == INT64_MAX - me.size / 2 && tensor[1] == -1, "exact integer means");
    }
  });
}

TEST_CASE("scale factors apply before and after, at every size") {
  on_every_placement([](const Rank& me, const Placement&) {
    for (const size_t count : {3, 9000}) {
      hvd_options scaled = options(nullptr);
      scaled.prescale = 0.5;
      scaled.postscale = 3;
      std::vector<float> reals(count, 5);
      std::vector<int32_t> integers(count, -5);
      me.submit(OpKind::allreduce, {in_place(reals), in_place(integers)}, scaled).finish();
      expect(reals == std::vector<float>(count, 7.5F * me.size), "scaled floats");
      expect(integers == std::vector<int32_t>(count, -6 * me.size), "integers truncated twice");
    }
  });
}

TEST_CASE("broadcasts from every root and uneven allgathers run fused") {
  on_every_placement([](const Rank& me, const Placement&) {
    const auto rows_of = [](int rank) { return static_cast<size_t>(rank % 3 * 2500); };
    const std::vector<int32_t> mine = counting(me.rank * 10000, rows_of(me.rank));
    const Pending gather = me.submit(OpKind::allgather, {input_only(mine)}, options("gather"));
    std::vector<std::vector<int32_t>> copies(me.size, counting(me.rank, 3001));
    std::vector<Pending> broadcasts;
    for (int root = 0; root < me.size; ++root) {
      hvd_options from = options(nullptr);
      from.root_rank = root;
      broadcasts.push_back(me.submit(OpKind::broadcast, {in_place(copies[root])}, from));
    }
    std::vector<int32_t> all;
    for (int rank = 0; rank < me.size; ++rank) {
      expect(broadcasts[rank].result<int32_t>() == counting(rank, 3001), "the values of ", rank);
      append(all, counting(rank * 10000, rows_of(rank)));
    }
    expect(gather.result<int32_t>() == all, "everyone's rows in order");
  });
}

TEST_CASE("alltoall delivers uneven blocks") {
  using Rows = int (*)(int from, int to);
  const std::vector<Rows> patterns{[](int from, int to) { return (from + 2 * to) % 4 * 700; },
                                   [](int from, int to) { return 10 * from + to; },
                                   // Each rank splits evenly, or all but one do.
                                   [](int from, int) { return 300 * from; },
                                   [](int from, int to) { return from == 1 ? to : 5; },
                                   // All post the same request, though their splits differ.
                                   [](int from, int to) { return from == to ? 900 : 1; }};
  on_every_placement([&](const Rank& me, const Placement&) {
    for (const Rows rows : patterns) {
      const auto block = [&](int from, int to) {
        return counting(from * 100000 + to * 5000, rows(from, to));
      };
      std::vector<int32_t> sent, expected;
      std::vector<int64_t> splits, expected_splits;
      for (int other = 0; other < me.size; ++other) {
        append(sent, block(me.rank, other));
        splits.push_back(rows(me.rank, other));
        append(expected, block(other, me.rank));
        expected_splits.push_back(rows(other, me.rank));
      }
      hvd_options split = options("shuffle");
      split.splits = splits.data();
      split.split_count = me.size;
      const Pending pending = me.submit(OpKind::alltoall, {input_only(sent)}, split);
      expect(pending.result<int32_t>() == expected, "the blocks for this rank");
      expect(pending.op->received_splits == expected_splits, "their sizes");
    }
  });
}

TEST_CASE("reducescatter gives each rank its rows of the allreduce") {
  on_every_placement([](const Rank& me, const Placement& placement) {
    const std::vector<float> input = noise(me.rank, size_t{7} * 3001);
    const std::vector<float> sum = sum_in_order(placement, input.size());
    const Range rows = part_of(7, me.size, me.rank);
    std::vector<float> output(rows.size() * 3001), flat(part_of(5, me.size, me.rank).size());
    me.submit(OpKind::reducescatter,
              {{input.data(), output.data(), HVD_FLOAT32, {7, 3001}},
               {input.data(), flat.data(), HVD_FLOAT32, {5}}},
              options("scatter"))
        .finish();
    expect(std::equal(output.begin(), output.end(), sum.data() + rows.begin * 3001), "its rows");
    expect(std::equal(flat.begin(), flat.end(), &sum[part_of(5, me.size, me.rank).begin]),
           "its rows of the second tensor");
  });
}

TEST_CASE("averages are scaled once, also where they widen, and leave a separate input alone") {
  on_every_placement([](const Rank& me, const Placement& placement) {
    const size_t count = 20011;
    std::vector<float> mean = sum_in_order(placement, count);
    for (float& value : mean) value *= static_cast<float>(1.0 / me.size);
    const std::vector<float> reals = noise(me.rank, count);
    const std::vector<int32_t> integers = counting(INT32_MAX - 30000 + 2 * me.rank, count);
    for (const OpKind kind : {OpKind::allreduce, OpKind::reducescatter}) {
      const Range mine =
          kind == OpKind::allreduce ? Range{0, count} : part_of(count, me.size, me.rank);
      std::vector<float> real_output(mine.size());
      std::vector<int32_t> integer_output(mine.size());
      me.submit(kind,
                {{reals.data(), real_output.data(), HVD_FLOAT32, {count}},
                 {integers.data(), integer_output.data(), HVD_INT32, {count}}},
                options(nullptr, HVD_AVERAGE))
          .finish();
      expect(std::equal(real_output.begin(), real_output.end(), &mean[mine.begin]), "the mean");
      const auto first = static_cast<int32_t>(INT32_MAX - 30000 + me.size - 1 + mine.begin);
      expect(integer_output == counting(first, mine.size()), "exact integer means");
    }
    expect(reals == noise(me.rank, count), "the input as it was");
  });
}

TEST_CASE("a thread's floating-point mode changes no result, and is left as it was") {
  for (const Placement& placement : {Placement{0, 0, 0}, Placement{0, 0, 1}}) {
    for (const size_t count : {2, 9000}) {
      std::vector<double> input(count, 1);
      input[0] = DBL_MIN / 4;
      check_job(placement, Settings(), [&](const Rank& me) {
        hvd_options mean = options(nullptr, HVD_AVERAGE);
        mean.flags = HVD_FLAG_WAIT_FOLLOWS;
        std::vector<double> values = input;
        flush_to_zero();
        std::fesetround(FE_UPWARD);
        me.submit(OpKind::allreduce, {in_place(values)}, mean).finish();
        expect(std::fegetround() == FE_UPWARD, "the thread's own mode");
        std::fesetenv(FE_DFL_ENV);
        expect(values == input, "the mean of equal values");
      });
    }
  }
}

TEST_CASE("a large broadcast is spread over the hosts, from any root") {
  check_job({0, 1, 1, 2, 3, 4, 4}, Settings(), [](const Rank& me) {
    for (const int root : {0, 2, 4}) {
      std::vector<int32_t> values = counting(me.rank, root == 2 ? 1'200'001 : 70'001);
      hvd_options from = options(nullptr);
      from.root_rank = root;
      me.submit(OpKind::broadcast, {in_place(values)}, from).finish();
      expect(values == counting(root, values.size()), "the values of ", root);
    }
  });
}

TEST_CASE("more tensors than one system call takes cross hosts from where they lie") {
  check_job({0, 1, 2}, Settings(), [](const Rank& me) {
    std::vector<float> values = noise(me.rank, size_t{5000} * 9);
    std::vector<Tensor> group;
    for (size_t at = 0; at < values.size(); at += 9) {
      group.push_back({&values[at], &values[at], HVD_FLOAT32, {9}});
    }
    me.submit(OpKind::allreduce, group, options(nullptr)).finish();
    expect(values == sum_in_order({0, 1, 2}, values.size()), "the ordered sum");
  });
}

TEST_CASE("a small operation that nobody waits for still runs") {
  check_job({0, 0}, Settings(), [](const Rank& me) {
    for (int repeat = 0; repeat < 20; ++repeat) {
      std::vector<int32_t> values{1};
      const Pending pending = me.submit(OpKind::allreduce, {in_place(values)}, options(nullptr));
      eventually([&] { return pending.op->stage() == Operation::Stage::ended; }, "its end");
      expect(values[0] == 2, "the sum");
      if (repeat % 2 == 0) me.barrier();
    }
  });
}

TEST_CASE("Adasum averages parallel vectors and adds orthogonal ones, tensor by tensor") {
  on_every_placement([](const Rank& me, const Placement&) {
    std::vector<double> parallel(1001, 3);
    std::vector<double> orthogonal(me.size);
    orthogonal[me.rank] = me.rank + 1;
    me.submit(OpKind::allreduce, {in_place(parallel), in_place(orthogonal)},
              options("a", HVD_ADASUM))
        .finish();
    expect(parallel == std::vector<double>(1001, 3), "the common vector");
    for (int i = 0; i < me.size; ++i) expect(orthogonal[i] == i + 1, "the sum");
  });
}

TEST_CASE("ranks that have joined are neutral, and unnamed operations match afterwards") {
  on_every_placement([](const Rank& me, const Placement&) {
    for (int step = 0; step < me.rank; ++step) {
      std::vector<int32_t> count{1};
      std::vector<float> least{static_cast<float>(me.rank)};
      me.submit(OpKind::allreduce, {in_place(count)}, options(nullptr)).finish();
      me.submit(OpKind::allreduce, {in_place(least)}, options(nullptr, HVD_MIN)).finish();
      expect(count[0] == me.size - 1 - step && least[0] == step + 1.0F, "only active ranks");
    }
    const Pending joined = me.submit(OpKind::join, {}, options(nullptr));
    joined.finish();
    expect(joined.op->last_joined_rank == me.size - 1, "the rank with the most steps");
    std::vector<int32_t> count{1};
    me.submit(OpKind::allreduce, {in_place(count)}, options(nullptr)).finish();
    expect(count[0] == me.size, "everyone again");
  });
}

TEST_CASE("process sets progress independently, and their ids are reused") {
  check_job({0, 0, 1, 1}, Settings(), [](const Rank& me) {
    const int low = me.runtime.add_process_set({0, 1, 2});
    const int high = me.runtime.add_process_set({3, 2});
    std::vector<int32_t> a{me.rank}, b{me.rank};
    // Rank 2 blocks in one set while the other waits for it, under the same name.
    if (me.rank >= 2)
      me.submit(OpKind::allreduce, {in_place(a)}, options("x", HVD_SUM, high)).finish();
    if (me.rank <= 2)
      me.submit(OpKind::allreduce, {in_place(b)}, options("x", HVD_SUM, low)).finish();
    expect(a[0] == (me.rank >= 2 ? 5 : me.rank) && b[0] == 3, "each set's own sum");
    me.runtime.remove_process_set(low);
    expect(me.runtime.add_process_set({0, 3}) == low, "the freed id");
  });
}

TEST_CASE("ranks with different fusion thresholds still cut their batches alike") {
  const Placement placement{0, 0, 1};
  const auto body = [&](const Rank& me) {
    std::vector<float> a = noise(me.rank, 30001), b = noise(me.rank, 20003);
    // Nothing runs before the first wait, so one round agrees on both.
    hvd_options together = options(nullptr);
    together.flags = HVD_FLAG_WAIT_FOLLOWS;
    const Pending first = me.submit(OpKind::allreduce, {in_place(a)}, together);
    const Pending second = me.submit(OpKind::allreduce, {in_place(b)}, together);
    expect(first.result<float>() == sum_in_order(placement, a.size()), "the first sum");
    expect(second.result<float>() == sum_in_order(placement, b.size()), "the second sum");
  };
  check_job(placement, Settings(), body, [](int rank, Settings& settings) {
    if (rank == 1) settings.fusion_threshold = 0;
  });
}
