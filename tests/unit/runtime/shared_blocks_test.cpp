#include <sys/mman.h>
#include <sys/stat.h>

#include <thread>

#include "common/io.h"
#include "common/strings.h"
#include "runtime/base/shared_block.h"
#include "tests/unit/runtime/placements.h"

using namespace hvd;
using namespace hvd::testing;

namespace {

constexpr size_t kCount = 20011;

// A copy of `values`, some way into a block of its own.
class InBlock {
 public:
  InBlock(const std::vector<float>& values, size_t offset)
      : memory_(SharedBlock::allocate((offset + values.size()) * sizeof(float)),
                SharedBlock::release),
        values_(static_cast<float*>(memory_.get()) + offset, values.size()) {
    std::ranges::copy(values, values_.begin());
  }

  [[nodiscard]] Tensor tensor() const {
    return {values_.data(), values_.data(), HVD_FLOAT32, {std::ssize(values_)}};
  }
  [[nodiscard]] std::vector<float> values() const { return {values_.begin(), values_.end()}; }
  [[nodiscard]] std::shared_ptr<SharedBlock> block() const {
    return SharedBlock::containing(memory_.get(), 1);
  }

 private:
  std::shared_ptr<void> memory_;
  std::span<float> values_;
};

size_t mapped_blocks() {
  return std::ranges::count_if(split(text_if_readable("/proc/self/maps"), '\n'),
                               [](const auto& line) { return contains(line, "hvdrun-block"); });
}

}  // namespace

TEST_CASE("tensors in shared blocks get the bits of any others, whichever ranks have them") {
  on_every_placement([](const Rank& me, const Placement&) {
    for (const int without : {-1, 0, me.size - 1}) {
      hvd_options scaled = options(nullptr, HVD_AVERAGE);
      scaled.prescale = without == -1 ? 0.3 : 1;
      std::vector<float> plain = noise(me.rank, kCount), small = noise(me.rank, 5);
      std::vector<float> unshared = plain;
      const InBlock first(plain, me.rank), second(plain, 0), third(small, 3);
      const Tensor varying = me.rank == without ? in_place(unshared) : second.tensor();
      for (int repeat = 0; repeat < 2; ++repeat) {
        me.submit(OpKind::allreduce,
                  {first.tensor(), in_place(plain), varying, in_place(small), third.tensor()},
                  scaled)
            .finish();
      }
      expect(first.values() == plain && third.values() == small, "the same bits");
      expect((me.rank == without ? unshared : second.values()) == plain, "the same bits anyway");
    }
  });
}

TEST_CASE("an allreduce of only empty tensors in shared blocks touches nothing") {
  on_every_placement([](const Rank& me, const Placement& placement) {
    const InBlock mine(noise(me.rank, kCount), 0);
    Tensor empty = mine.tensor();
    empty.shape = {0};
    me.submit(OpKind::allreduce, {empty}, options(nullptr)).finish();
    // The large tensor keeps the empty ones from travelling with the round.
    std::vector<float> plain = noise(me.rank, kCount);
    me.submit(OpKind::allreduce, {empty, empty, in_place(plain)}, options(nullptr)).finish();
    expect(plain == sum_in_order(placement, kCount), "the ordered sum");
    expect(mine.values() == noise(me.rank, kCount), "an untouched block");
    me.submit(OpKind::allreduce, {mine.tensor()}, options(nullptr)).finish();
    expect(mine.values() == sum_in_order(placement, kCount), "the ordered sum afterwards");
  });
}

TEST_CASE("ranks map each other's blocks once, and freed blocks do not pile up") {
  const SeparateMappings separate;
  check_job({0, 0, 0}, Settings(), [](const Rank& me) {
    for (int repeat = 0; repeat < 10; ++repeat) {
      const InBlock mine(noise(me.rank, kCount), 0);
      me.submit(OpKind::allreduce, {mine.tensor()}, options(nullptr)).finish();
      expect(mine.values() == sum_in_order({0, 0, 0}, kCount), "the ordered sum");
      me.barrier();
      const size_t mapped = mapped_blocks(), least = kRanksAreThreads ? 9 : 3;
      expect(mapped >= least && mapped <= 2 * least, "not ", mapped, " mappings");
      me.barrier();
    }
    me.runtime.close();
    eventually([] { return mapped_blocks() == 0; }, "no mapping to be left");
  });
}

TEST_CASE("one block serves several process sets, and a rank that has joined needs none") {
  check_job({0, 0, 0}, Settings(), [](const Rank& me) {
    const int pair = me.runtime.add_process_set({0, 1});
    if (me.rank < 2) {
      const InBlock mine(std::vector<float>(kCount, 1), 0);
      me.submit(OpKind::allreduce, {mine.tensor()}, options("x", HVD_SUM, pair)).finish();
      me.submit(OpKind::allreduce, {mine.tensor()}, options("x")).finish();
      expect(mine.values() == std::vector<float>(kCount, 4), "two sums of two");
    }
    me.submit(OpKind::join, {}, options(nullptr)).finish();
  });
}

TEST_CASE("whenever a rank leaves, every reduction in shared blocks is right or has failed") {
  const SeparateMappings separate;
  for (int repeat = 0; repeat < 40; ++repeat) {
    const Placement placement = repeat % 2 == 0 ? Placement{0, 0, 0} : Placement{0, 0, 1, 1};
    const std::vector<float> sum = sum_in_order(placement, kCount);
    check_job(placement, tiny_settings(), [&](const Rank& me) {
      const std::vector<float> input = noise(me.rank, kCount), wiped(kCount, -1);
      const InBlock mine(input, 0);
      auto* values = static_cast<float*>(mine.tensor().output);
      me.barrier();
      const std::jthread closer([&] {
        std::this_thread::sleep_for(std::chrono::microseconds(100 * repeat));
        if (me.rank == 1) me.runtime.close();
      });
      try {
        for (;; std::ranges::copy(input, values)) {
          me.submit(OpKind::allreduce, {mine.tensor()}, options(nullptr)).finish();
          expect(mine.values() == sum, "the ordered sum");
        }
      } catch (const Error&) {
        std::ranges::copy(wiped, values);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
        expect(mine.values() == wiped, "no write after the failure");
      }
    });
  }
}

TEST_CASE("a withdrawn block keeps its contents, and is cut off from other mappings") {
  const SeparateMappings separate;
  const InBlock mine(noise(0, kCount), 0);
  const std::shared_ptr<SharedBlock> block = mine.block();
  auto* theirs = static_cast<float*>(::mmap(nullptr, kCount * sizeof(float), PROT_READ | PROT_WRITE,
                                            MAP_SHARED, block->descriptor(), 0));
  block->make_private();
  std::fill_n(theirs, kCount, 1);
  CHECK(mine.values() == noise(0, kCount));
  *reinterpret_cast<float*>(block->data()) = 2;
  CHECK(theirs[0] == 1);
  CHECK(mine.block() == nullptr);
  ::munmap(theirs, kCount * sizeof(float));
}

TEST_CASE("a freed block gives its pages back while others still have it open") {
  Fd theirs;
  {
    // Not a whole number of pages, whatever their size.
    const InBlock mine(noise(0, kCount), 0);
    theirs = Fd(::dup(mine.block()->descriptor()));
  }
  struct stat status{};
  REQUIRE(::fstat(theirs.get(), &status) == 0);
  CHECK(status.st_blocks == 0);
}
