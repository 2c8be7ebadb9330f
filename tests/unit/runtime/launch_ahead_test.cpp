#include "runtime/engine/negotiation/launch_ahead.h"

#include <random>

#include "common/text.h"
#include "runtime/engine/negotiation/matcher.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

Request request(const std::string& name, int64_t length = 3) {
  return {.kind = OpKind::allreduce, .name = name, .tensors = {{DType::float32, {length}}}};
}

// Returns whether it was expected.
bool launch(LaunchPredictor& predictor, const Request& next) {
  const bool expected = predictor.expects(next);
  predictor.record(next);
  return expected;
}

}  // namespace

TEST_CASE("any loop with one operation that is unlike its others is learnt in five steps") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int64_t> lengths(random() % 30);
    for (int64_t& length : lengths) length = static_cast<int64_t>(random() % 3);
    LaunchPredictor predictor;
    int number = 0;
    for (int step = 0; step < 8; ++step) {
      bool expected = true;
      for (const int64_t length : lengths) {
        expected &= launch(predictor, request(cat("allreduce.noname.", ++number), length));
      }
      expected &= launch(predictor, request("bucket"));
      if (step < 2) REQUIRE_FALSE(expected);
      if (step >= 5) REQUIRE(expected);
    }
  }
}

TEST_CASE("only one request is ever expected") {
  LaunchPredictor predictor;
  for (int number = 1; number < 10; ++number) predictor.record(request(cat("a.noname.", number)));
  CHECK(predictor.expects(request("a.noname.10")));
  for (const char* other : {"a.noname.11", "a.noname.010", "a.noname.", "b.noname.10"}) {
    CHECK_FALSE(predictor.expects(request(other)));
  }
  CHECK_FALSE(predictor.expects(request("a.noname.10", 4)));
}

TEST_CASE("a loop stays known among names that never come again") {
  LaunchPredictor predictor;
  for (int step = 0; step < 10000; ++step) {
    const bool expected = launch(predictor, request("bucket"));
    if (step >= 5) REQUIRE(expected);
    REQUIRE_FALSE(launch(predictor, request(cat("loss.", step))));
  }
}

TEST_CASE("agreed operations wait for those that were launched ahead of them") {
  const auto make = [] { return std::make_shared<Operation>(); };
  const std::vector<OperationPtr> ops{make(), make(), make(), make()};
  LaunchSequencer sequencer;
  sequencer.add(ops[2]);
  sequencer.add_launched(2, ops[1]);
  CHECK(sequencer.take_batch(2).empty());
  sequencer.add(ops[3]);
  sequencer.add_launched(1, ops[0]);
  CHECK(sequencer.take_batch(2) == std::vector{ops[0]});
  CHECK(sequencer.take_batch(2) == std::vector{ops[1]});
  CHECK(sequencer.take_batch(2) == std::vector{ops[2], ops[3]});
  CHECK(sequencer.take_batch(2).empty());
}

TEST_CASE("a name that was launched ahead may be used again, and matches in order") {
  Matcher matcher(2, [](int group_rank) { return cat("member ", group_rank); });
  std::vector<Match> matches;
  const auto receive = [&](int group_rank, int64_t length, bool launched) {
    std::string encoded;
    request("loss", length).encode(encoded);
    matcher.receive(group_rank, encoded, Time(), matches, launched);
  };
  receive(0, 1, true);
  receive(0, 2, true);
  receive(0, 3, false);
  CHECK_THROWS_WITH(receive(0, 4, false), Catch::Contains("twice"));
  CHECK(matcher.launch_missed_by(1).has_value());
  CHECK_FALSE(matcher.launch_missed_by(0).has_value());
  for (const int64_t length : {1, 2, 3}) receive(1, length, false);
  REQUIRE(matches.size() == 3);
  for (size_t i = 0; i < 3; ++i) {
    CHECK(matches[i].problem.empty());
    CHECK(matches[i].launch_index == (i + 1) % 3);
  }
  CHECK_FALSE(matcher.has_unmatched_launches());
}
