#include "runtime/transport/shm/shared_region.h"
#include "tests/unit/catch.h"
#include "tests/unit/runtime/ranks.h"

using namespace hvd;
using namespace hvd::testing;

// Hidden. Under ThreadSanitizer CTest runs it, and expects a report.
TEST_CASE("two ranks write to one byte of their staging buffer", "[.][race]") {
  const Layout layout(PeerTable{.by_rank = {{}, {}}}, {0, 1});
  const Descriptor memory = SharedRegion::create(layout, Settings());
  const SharedRegion segments[] = {{memory, layout, Settings()}, {memory, layout, Settings()}};
  std::atomic<int> turn = 0;
  run_ranks(2, [&](int rank) {
    // In turn, but with nothing that orders the writes.
    eventually([&] { return turn.load(std::memory_order_relaxed) == rank; }, "its turn");
    *segments[rank].staging() = std::byte(rank);
    turn.store(rank + 1, std::memory_order_relaxed);
  });
}
