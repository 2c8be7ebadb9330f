#include <cmath>
#include <random>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/monitor/goodput.h"
#include "launcher/monitor/stragglers.h"
#include "launcher/monitor/watch_view.h"
#include "proto/python_state.h"
#include "runtime/engine/tracing/step_detector.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

std::vector<double> parts(const Goodput& goodput) {
  return {goodput.starting, goodput.training, goodput.lost, goodput.recovering, goodput.stalled};
}

GoodputAccount training_from_10() {
  GoodputAccount account(JobRecord{});
  account.workers_started(2);
  account.stepped(10);
  return account;
}

// Ranks that are busy for the given shares of 10 s, as counted or as samples would have it.
struct Ranks10s {
  void add(const std::vector<double>& busy) {
    constexpr auto kSamples = static_cast<int>(10 * python_state::kSamplesPerSecond);
    std::vector<RankSamples> ranks(busy.size());
    for (size_t i = 0; i < busy.size(); ++i) {
      pb::WorkerSample& earlier = ranks[i].earlier.emplace();
      earlier.set_phase(pb::WorkerSample::RUNNING);
      pb::WorkerSample& latest = ranks[i].latest.emplace(earlier);
      latest.set_clock(10);
      latest.set_operations(1);
      if (is_sampled) latest.mutable_torch()->set_uses_nccl(uses_nccl);
      const double seen = std::binomial_distribution(kSamples, busy[i])(random) / double{kSamples};
      latest.mutable_progress()->set_blocked(10 * (1 - (is_sampled ? seen : busy[i])));
    }
    detector.add_slice(ranks);
  }

  bool is_sampled = false;
  bool uses_nccl = false;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  StragglerDetector detector;
};

}  // namespace

TEST_CASE("a failure costs the training since the last checkpoint, and the time to the next step") {
  GoodputAccount account = training_from_10();
  account.saved(70);
  account.open("stall", 80);
  account.close("stall", 85);
  account.interrupt(100, true);
  CHECK(parts(account.update(102)) == std::vector<double>{10, 60, 25, 2, 5});
  account.restart(103, "failure", "killed");
  account.workers_started(104);
  account.init_ended(105);
  CHECK(account.update(108).recovering == 8);
  CHECK(account.incidents().back().ongoing);
  account.stepped(109);
  account.finish(200, std::nullopt);
  CHECK(parts(account.update(200)) == std::vector<double>{10, 151, 25, 9, 5});
  CHECK(account.update(200).failures == 1);
  const Incident& failure = account.incidents().back();
  CHECK(std::tuple(failure.time, failure.cost, failure.lost, failure.ongoing) ==
        std::tuple(100, 34, 25, false));
}

TEST_CASE("a checkpoint on the way out loses nothing, and none at all loses everything") {
  const bool saves = GENERATE(false, true);
  GoodputAccount account = training_from_10();
  account.interrupt(100, true);
  if (saves) account.saved(103);
  account.restart(104, "failure", "preempted");
  CHECK(account.update(104).lost == (saves ? 0 : 90));
}

TEST_CASE("a failure in a recovery has its own cost, and the parts still make the whole") {
  GoodputAccount account = training_from_10();
  account.saved(50);
  account.interrupt(50, true);
  account.restart(51, "failure", "first");
  account.interrupt(57, true);
  account.finish(59, "second");
  CHECK(parts(account.update(59)) == std::vector<double>{10, 40, 2, 7, 0});
  CHECK(account.incidents()[0].cost == 7);
  CHECK(account.incidents()[1].cost == 2);
}

TEST_CASE("waiting is outside the total, and a new launcher goes on with the account") {
  GoodputAccount first(JobRecord{});
  first.waited_until(500);
  first.stepped(510);
  GoodputAccount second(JobRecord{.epoch = 2, .goodput = first.update(600)});
  CHECK(parts(second.update(700)) == std::vector<double>{10, 190, 0, 0, 0});
  CHECK(second.update(700).waiting == 500);
}

TEST_CASE("a failure after a takeover also loses what the earlier launcher has seen") {
  const double saved = GENERATE(0, 40, 110);
  GoodputAccount first = training_from_10();
  first.open("stall", 80);
  first.close("stall", 85);
  const Goodput before = first.update(100);
  JobRecord record{.epoch = 2, .goodput = before};
  record.incidents = first.incidents();
  GoodputAccount second(record);
  second.saved(saved);
  second.interrupt(120, true);
  second.restart(120, "failure", "killed");
  const double lost = saved == 0 ? 105 : saved == 40 ? 75 : 10;
  CHECK(parts(second.update(120)) == std::vector<double>{10, 105 - lost, lost, 0, 5});
}

TEST_CASE("many stalls do not push a failure out of the record") {
  GoodputAccount account = training_from_10();
  account.restart(20, "failure", "killed");
  for (int time = 100; time < 10'000; time += 10) {
    account.open("stall", time);
    account.close("stall", time + 5);
  }
  CHECK(account.incidents().size() == 100);
  CHECK(account.incidents()[0].cause == "killed");
  CHECK(account.update(10'000).stalled == 990 * 5);
}

TEST_CASE_METHOD(Ranks10s, "ranks that are 20% slower are found, even if they are half of all") {
  is_sampled = GENERATE(false, true);
  for (int slice = 0; slice < StragglerDetector::kSlices; ++slice) {
    CHECK_FALSE(detector.find(false));
    add({0.75, 0.75, 0.9, 0.9});
  }
  const Stragglers found = detector.find(false).value_or(Stragglers());
  CHECK(found.ranks == std::vector{2, 3});
  CHECK(std::abs(found.slowdown - 0.2) < (is_sampled ? 0.08 : 1e-9));
}

TEST_CASE_METHOD(Ranks10s, "with NCCL a slowdown is of the step, which the quick ranks wait out") {
  is_sampled = uses_nccl = true;
  for (int slice = 0; slice < StragglerDetector::kSlices; ++slice) add({0, 0.08});
  CHECK_FALSE(detector.find(false));
  for (int slice = 0; slice < StragglerDetector::kSlices; ++slice) {
    uses_nccl = slice > 0;
    add({0, 0.5});
  }
  CHECK(std::abs(detector.find(false).value_or(Stragglers()).slowdown - 1) < 0.2);
}

TEST_CASE_METHOD(Ranks10s, "evenly loaded ranks have no straggler in a day of samples") {
  is_sampled = true;
  const double busy = GENERATE(0.1, 0.5, 0.9);
  const size_t size = GENERATE(2, 16);
  int named = 0;
  for (int slice = 0; slice < 8640; ++slice) {
    add(std::vector(size, busy));
    named += detector.find(false) ? 1 : 0;
  }
  CHECK(named == 0);
}

TEST_CASE_METHOD(Ranks10s, "neither one long pause nor a few percent make a straggler") {
  for (int slice = 0; slice < 20; ++slice) {
    add(slice == 10 ? std::vector{1.0, 0.05, 0.05} : std::vector{0.8, 0.8, 0.86});
    CHECK_FALSE(detector.find(false));
  }
}

TEST_CASE_METHOD(Ranks10s, "a rank that has become slow is named with its present slowdown") {
  for (int slice = 0; slice < 5; ++slice) add({0.9, 0.95});
  for (int slice = 0; slice < 4; ++slice) {
    CHECK_FALSE(detector.find(false));
    add({0.7, 0.98});
  }
  CHECK(std::abs(detector.find(false).value_or(Stragglers()).slowdown - 0.4) < 1e-9);
}

TEST_CASE("steps are found among any number of reductions, and again after another phase") {
  const int period = GENERATE(1, 3, 1000);
  StepDetector detector;
  int unnamed = 0;
  const auto count = [&](const char* phase) {
    int steps = 0;
    for (int i = 0; i < 100 * period; ++i) {
      steps += detector.begins_step(cat("allreduce.", phase, i % period), 0) ? 1 : 0;
      steps += detector.begins_step(cat("allreduce.noname.", ++unnamed), 0) ? 1 : 0;
    }
    return steps;
  };
  for (const char* phase : {"train", "evaluate", "allreduce.noname.0."}) {
    CHECK(count(phase) >= 90);
    CHECK(count(phase) == 100);
  }
}

TEST_CASE("a week's series stays small, covers the week, and reads back") {
  Series series;
  for (int poll = 0; poll < 3024; ++poll) {
    Series::Interval interval{.from = poll * 200.0, .to = (poll + 1) * 200.0};
    interval.values[Series::kCpu].assign(1024, static_cast<float>(poll % 2));
    interval.values[Series::kCpu][1] = NAN;
    series.add(interval);
  }
  const Series read(series.text() + "{\"from\": [");
  CHECK(read.text() == series.text());
  REQUIRE(read.intervals().size() == 64);
  CHECK(read.intervals().front().from == 0);
  CHECK(read.intervals().back().from == 604'600);
  CHECK(std::abs(read.intervals()[0].values[Series::kCpu][0] - 0.5) < 0.05);
  CHECK(std::isnan(read.intervals()[0].values[Series::kCpu][1]));
}

TEST_CASE("a large job's status keeps the rows of its stragglers") {
  JobRecord record{.state = "running", .size = 300};
  LiveView live{.straggler = 299};
  for (int rank = 0; rank < record.size; ++rank) {
    record.ranks.push_back({.rank = rank, .host = cat("host", rank), .state = "running"});
    live.ranks.push_back({.activity = "running", .straggler = rank >= 280});
  }
  const std::string text = status_text(record, live, false);
  for (int rank = 0; rank < record.size; ++rank) {
    CAPTURE(rank);
    const bool is_shown = contains(text, cat(" host", rank, ' '));
    CHECK(is_shown == (rank < 8 || (rank >= 280 && rank < 288) || rank == 299));
  }
  CHECK(contains(text, "and 283 more, which --json lists: running\n"));
}

TEST_CASE("a watch of 1,024 ranks fits the screen, and has the host that needs a look") {
  WatchedJob job{.record = {.name = "\033[2J", .state = "running"}, .live = LiveView()};
  for (int rank = 0; rank < 1024; ++rank) {
    job.record.ranks.push_back({.rank = rank, .host = cat("host", rank / 8)});
    job.live->ranks.push_back({.activity = "running", .straggler = rank == 1000});
  }
  const std::vector<std::string> screen = watch_screen(job, 80, 23);
  CHECK(screen.size() <= 23);
  CHECK(std::ranges::max(screen, {}, &std::string::size).size() <= 80);
  CHECK(contains(join(screen, "\n"), "host125  1000-1007  7 running, 1 straggler"));
  CHECK_FALSE(contains(join(screen, ""), "\033"));
}
