#include "launcher/monitor/trace.h"

#include "common/strings.h"
#include "common/text.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

constexpr int64_t kSecond = 1'000'000'000;

std::pair<std::string, Trace::Summary> written(Trace& trace) {
  std::string text;
  const Trace::Summary summary = trace.write([&text](std::string_view part) { text += part; });
  return {text, summary};
}

TEST_CASE("a host's clock is taken from the quickest exchange") {
  HostClock clock;
  clock.add(0, 5'000 + 900, 1'000);
  clock.add(2'000, 5'000 + 2'010, 2'020);
  clock.add(4'000, 5'000 + 4'001, 4'800);
  clock.estimate();
  CHECK(clock.to_launcher(8'000) == 3'000);
  CHECK(clock.lead() == 5'000);
  CHECK(clock.error() == 10);
}

TEST_CASE("a clock that drifts is followed") {
  const auto host_time = [](int64_t time) { return 7 * kSecond + time + time / 10'000; };
  HostClock clock;
  for (int64_t time = 0; time < 100 * kSecond; time += kSecond) {
    clock.add(time, host_time(time + 50'000), time + 100'000);
  }
  clock.estimate();
  for (const int64_t time : {0 * kSecond, 30 * kSecond, 100 * kSecond}) {
    CHECK(std::abs(clock.to_launcher(host_time(time)) - time) < 1'000);
  }
}

TEST_CASE("samples become nested slices, and a user's text stays text") {
  Trace trace(1 << 20, 1);
  trace.add(
      "host\ta\t1000\t1000\t1000\t1\nrank\t0\t0\n"
      "s\t2000\tMain\t0\tmain\t\"load\xff\ns\t3000\tMain\t1\tstep\ns\t5500\tMain\t2\n"
      "nonsense\ns\ts\nc\t1\n");
  const auto [text, summary] = written(trace);
  CHECK(contains(text, R"("ts":1.000,"dur":3.500,"cat":"python","name":"main")"));
  CHECK(
      contains(text, "\"ts\":1.000,\"dur\":1.000,\"cat\":\"python\",\"name\":\"\\\"load\uFFFD\""));
  CHECK(contains(text, R"("ts":2.000,"dur":2.500,"cat":"python","name":"step")"));
  CHECK(summary.warnings.empty());
}

TEST_CASE("a trace keeps to its size, and says what it lacks") {
  constexpr size_t kMaxBytes = 100'000;
  Trace trace(kMaxBytes, 2);
  for (int64_t time = kSecond; time < 3'000 * kSecond; time += kSecond) {
    trace.add(cat("host\ta\t", time, '\t', time, '\t', time, "\t1\nrank\t0\t0\nc\t", time, '\t',
                  time + 9, "\tallreduce\ns\t", time, "\tMain\t0\tf\nsilent\tb\n"));
  }
  const auto [text, summary] = written(trace);
  CHECK(text.size() < kMaxBytes / 2);
  CHECK(summary.collectives > 100);
  REQUIRE(summary.warnings.size() == 3);
  CHECK(summary.warnings[0].starts_with("rank 0: the later collectives do not fit"));
  CHECK(summary.warnings[2] == "the last records are missing from b");
}

}  // namespace
}  // namespace hvd
