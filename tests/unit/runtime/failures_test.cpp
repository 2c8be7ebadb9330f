#include <atomic>
#include <thread>

#include "tests/unit/runtime/check_job.h"

using namespace hvd;
using namespace hvd::testing;

namespace {

const std::vector<std::vector<int>> kPlacements{{0, 0, 0}, {0, 1, 2}, {0, 1, 1, 2, 3, 3}};

void expect_mention(const std::string& text, const std::string& part) {
  expect(text.find(part) != std::string::npos, "'", part, "' in '", text, "'");
}

// The error of a submission or of its operation, whichever comes first.
std::string sum_outcome(const Rank& me, const char* name, size_t count = 1, int set = 0) {
  std::vector<float> values(count);
  try {
    return me.submit(OpKind::allreduce, {in_place(values)}, options(name, HVD_SUM, set)).outcome();
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

TEST_CASE("a mismatch fails on all ranks with both values, and the runtime stays usable") {
  for (const auto& placement : kPlacements) {
    check_job(placement, Settings(), [](const Rank& me) {
      const std::string error = sum_outcome(me, "w", me.rank == 1 ? 3 : 2);
      for (const char* part : {"shape", "allreduce.w", "[2]", "rank 1 on host", "[3]"}) {
        expect_mention(error, part);
      }
      expect(sum_outcome(me, "w").empty(), "the name to work afterwards");
    });
  }
}

TEST_CASE("a name in flight is refused, and the first operation is unaffected") {
  check_job({0, 0}, Settings(), [](const Rank& me) {
    std::vector<int32_t> first{1};
    if (me.rank == 1) me.barrier();
    const Pending pending = me.submit(OpKind::allreduce, {in_place(first)}, options("x"));
    if (me.rank == 0) {
      expect_mention(sum_outcome(me, "x"), "already in flight");
      me.barrier();
    }
    expect(pending.result<int32_t>()[0] == 2, "the first sum");
  });
}

TEST_CASE("whichever rank leaves, all others fail and name it") {
  for (const auto& placement : kPlacements) {
    for (int leaver = 0; leaver < std::ssize(placement); ++leaver) {
      check_job(placement, Settings(), [&](const Rank& me) {
        if (me.rank == leaver) return;
        const std::string failed_rank =
            cat("rank ", leaver, " on host", placement[leaver], " has shut");
        expect_mention(sum_outcome(me, "pending"), failed_rank);
        expect_mention(sum_outcome(me, "later"), failed_rank);
      });
    }
  }
}

TEST_CASE("ranks that leave straight after their last operation cost the others nothing") {
  for (int repeat = 0; repeat < 30; ++repeat) {
    for (const auto& placement : kPlacements) {
      check_job(placement, tiny_settings(), [&](const Rank& me) {
        const std::string error = sum_outcome(me, "last", repeat % 2 == 0 ? 1 : 3000);
        expect(error.empty(), "no error, not ", error);
      });
    }
  }
}

TEST_CASE("a set goes on after a rank outside it has left") {
  check_job({0, 1, 1}, Settings(), [](const Rank& me) {
    const int set = me.runtime.add_process_set({0, 2});
    if (me.rank == 1) return;
    expect_mention(sum_outcome(me, "global"), "rank 1");
    expect(sum_outcome(me, "subset", 1, set).empty(), "the set to work");
  });
}

TEST_CASE("a rank that leaves because one set failed tells its other sets why") {
  check_job({0, 1, 1}, Settings(), [](const Rank& me) {
    const int first = me.runtime.add_process_set({0, 1});
    const int second = me.runtime.add_process_set({1, 2});
    if (me.rank == 0) return;
    const std::string error = sum_outcome(me, "x", 1, me.rank == 1 ? first : second);
    expect_mention(error, "rank 0 on host0 has shut");
    if (me.rank == 2) expect_mention(error, "rank 1 on host1 has shut");
  });
}

TEST_CASE("shutting down fails this rank's own pending operations") {
  const Shared<std::atomic<bool>> closed;
  check_job({0, 1}, Settings(), [&](const Rank& me) {
    if (me.rank == 1) return eventually([&] { return (*closed).load(); }, "rank 0 to close");
    std::vector<float> values(1);
    const Pending pending = me.submit(OpKind::allreduce, {in_place(values)}, options("x"));
    me.runtime.close();
    *closed = true;
    expect_mention(pending.outcome(), "this rank has shut the runtime down");
  });
}

TEST_CASE("a stall shutdown names the ranks that are missing, even idle ones") {
  Settings settings;
  settings.stall_warning = settings.stall_shutdown = std::chrono::seconds(1);
  for (const auto& placement : kPlacements) {
    const Shared<std::atomic<int>> finished;
    check_job(placement, settings, [&](const Rank& me) {
      if (me.rank == 0 || me.rank == 2) {
        eventually([&] { return *finished == me.size - 2; }, "the others to give up");
        return expect_mention(sum_outcome(me, "late"), "Missing ranks");
      }
      const std::string error = sum_outcome(me, "lonely");
      ++*finished;
      expect_mention(error, "Missing ranks:\n0!: [allreduce.lonely]\n2!: [allreduce.lonely]");
    });
  }
}

TEST_CASE("ranks that add different process sets are told so") {
  check_job({0, 0}, Settings(), [](const Rank& me) {
    try {
      me.runtime.add_process_set({me.rank});
      expect(false, "a mismatch");
    } catch (const Error& error) {
      expect_mention(error.what(), "adding ranks [0]");
      expect_mention(error.what(), "adding ranks [1]");
    }
    expect(me.runtime.add_process_set({1}) == 1, "the first id");
  });
}

TEST_CASE("nobody waits for the connection of a rank that left while a set was being formed") {
  for (const auto& placement : kPlacements) {
    for (const int leaver : {0, 2}) {
      check_job(placement, Settings(), [&](const Rank& me) {
        if (me.rank == leaver) {
          // It agrees to the set, and goes no further.
          const auto op = std::make_shared<Operation>();
          op->request = {
              .kind = OpKind::change_sets, .name = "process_set.change", .set_change = {{0, 2}}};
          const auto everyone = me.runtime.member_set(0);
          me.runtime.submit(*everyone, op, false, WaitHint::next);
          return Pending{op, everyone->engine}.finish();
        }
        try {
          me.runtime.add_process_set({0, 2});
          expect(false, "a failure");
        } catch (const Error& error) {
          expect_mention(error.what(), cat("rank ", leaver, " on host", placement[leaver]));
        }
      });
    }
  }
}

TEST_CASE("a peer is blamed only when an operation fails because of it") {
  check_job({0, 0, 1}, Settings(), [](const Rank& me) {
    for (int repeat = 0; repeat < 20; ++repeat) {
      me.runtime.remove_process_set(me.runtime.add_process_set({0, 2}));
    }
    expect(me.blames == 0, "no blame for removing sets");
    if (me.rank == 1) return;
    expect_mention(sum_outcome(me, "x"), "rank 1");
    expect(me.blames == 1, "blame for the failure");
  });
}

TEST_CASE("a shutdown may meet the removal of a set") {
  for (int repeat = 0; repeat < 100; ++repeat) {
    check_job({0, 0}, Settings(), [repeat](const Rank& me) {
      const int set = me.runtime.add_process_set({me.size - 1});
      const std::jthread closer([&] {
        if (me.rank == 0) return;
        std::this_thread::sleep_for(std::chrono::microseconds(3 * repeat));
        me.runtime.close();
      });
      try {
        me.runtime.remove_process_set(set);
      } catch (const Error& error) {
        expect_mention(error.what(), "shut");
      }
    });
  }
}
