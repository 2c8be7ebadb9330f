// What only a rank that is a process can do.
#include <csignal>
#include <thread>

#include "tests/unit/runtime/placements.h"

using namespace hvd;
using namespace hvd::testing;

TEST_CASE("whenever a rank is killed, every reduction is right or fails and names it") {
  for (int repeat = 0; repeat < 6; ++repeat) {
    const Placement placement = repeat % 2 == 0 ? Placement{0, 0, 0} : Placement{0, 0, 1, 1};
    const std::vector<float> sum = sum_in_order(placement, 5000);
    const int victim = repeat % 3;
    const std::string ends = run_job(placement, tiny_settings(), [&](const Rank& me) {
      me.barrier();
      const std::jthread killer([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(repeat));
        if (me.rank == victim) ::kill(::getpid(), SIGKILL);
      });
      try {
        for (;;) {
          std::vector<float> values = noise(me.rank, sum.size());
          me.submit(OpKind::allreduce, {in_place(values)}, options(nullptr)).finish();
          expect(values == sum, "the ordered sum");
        }
      } catch (const Error& error) {
        const std::string_view text = error.what();
        expect(text.find(cat("rank ", victim, " on")) != text.npos, "the victim in ", text);
      }
    });
    CHECK(ends == cat("rank ", victim, ": ended by signal ", SIGKILL, '\n'));
  }
}
