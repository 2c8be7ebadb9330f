#include "runtime/engine/negotiation/matcher.h"

#include "common/text.h"
#include "runtime/engine/negotiation/stall.h"
#include "tests/unit/catch.h"

using namespace hvd;
using namespace std::chrono_literals;

namespace {

constexpr Time kStart = Time{} + 1000s;

Request request(const std::string& name, OpKind kind = OpKind::allreduce) {
  Request result{.kind = kind, .name = name};
  if (kind != OpKind::join) result.tensors = {{DType::float32, {2, 3}}};
  return result;
}

struct Table {
  Matcher matcher{3, [](int group_rank) { return cat("member ", group_rank); }};

  std::vector<Match> receive(int group_rank, const Request& received, Time now = kStart) {
    std::string encoded;
    received.encode(encoded);
    std::vector<Match> matches;
    matcher.receive(group_rank, encoded, now, matches);
    return matches;
  }

  // The match when the last member's request has been altered.
  Match with_last(OpKind kind, const std::function<void(Request&)>& alter) {
    Request last = request("t", kind);
    receive(0, last);
    receive(1, last);
    alter(last);
    return receive(2, last).at(0);
  }
};

}  // namespace

TEST_CASE("an operation matches when its last member submits it, whatever else waits") {
  Table table;
  for (const int group_rank : {0, 1}) CHECK(table.receive(group_rank, request("a")).empty());
  for (const int group_rank : {2, 1}) CHECK(table.receive(group_rank, request("b")).empty());
  CHECK(table.receive(0, request("b")).at(0).request.name == "b");
  CHECK(table.receive(2, request("a")).at(0).problem.empty());
  CHECK(table.matcher.oldest_unmatched() == kNever);
}

TEST_CASE("each kind of disagreement is named with both values") {
  const auto problem = [](const std::function<void(Request&)>& alter) {
    return Table().with_last(OpKind::allreduce, alter).problem;
  };
  CHECK(problem([](Request& r) { r.tensors[0].shape = {3, 2}; }) ==
        "Mismatched shape in 't': member 0 has [2, 3], but member 2 has [3, 2]");
  CHECK_THAT(problem([](Request& r) { r.tensors[0].dtype = DType::int64; }),
             mentions("float32, but member 2 has int64"));
  CHECK_THAT(problem([](Request& r) { r.reduce_op = ReduceOp::max; }), mentions("has Max"));
  CHECK_THAT(problem([](Request& r) { r.prescale = 0.5; }), mentions("prescale"));
  CHECK_THAT(problem([](Request& r) { r.postscale = 2; }), mentions("postscale"));
  CHECK_THAT(problem([](Request& r) { r.root_rank = 1; }), mentions("root rank"));
  CHECK_THAT(problem([](Request& r) { r.on_device = true; }), mentions("has GPU"));
  CHECK_THAT(problem([](Request& r) { r.tensors.clear(); }), mentions("number of tensors"));
}

TEST_CASE("allgather may differ in dimension 0 only") {
  const Match match =
      Table().with_last(OpKind::allgather, [](Request& r) { r.tensors[0].shape = {0, 3}; });
  CHECK(match.problem.empty());
  CHECK(match.rows_by_member == std::vector<std::vector<int64_t>>{{2}, {2}, {0}});
  CHECK_THAT(
      Table().with_last(OpKind::allgather, [](Request& r) { r.tensors[0].shape = {2, 4}; }).problem,
      mentions("after dimension 0"));
}

TEST_CASE("what all hear of an alltoall does not grow with its splits") {
  Request few{.kind = OpKind::alltoall, .name = "t", .splits = {9, 2}};
  Request many = few;
  many.splits.resize(4096, 5);
  std::string small, large;
  few.encode(small);
  many.encode(large);
  CHECK(large == small);
  CHECK(Request::decode(large).own_rows() == std::vector<int64_t>{2, 9});
}

TEST_CASE("a join completes what waited for that member, and then starts afresh") {
  Table table;
  for (const int group_rank : {0, 1}) {
    table.receive(group_rank, request("sum"));
    table.receive(group_rank, request("copy", OpKind::broadcast));
  }
  const Request join = request("join", OpKind::join);
  const std::vector<Match> matches = table.receive(2, join);
  REQUIRE(matches.size() == 2);
  CHECK(matches[0].problem.empty());
  CHECK(matches[0].submitted == std::vector{true, true, false});
  CHECK_THAT(matches[1].problem, mentions("member 2 has called join()"));
  CHECK(table.receive(1, join).empty());
  CHECK(table.receive(0, join).at(0).last_group_rank == 0);
  for (const int group_rank : {0, 1}) CHECK(table.receive(group_rank, request("sum")).empty());
}

TEST_CASE("stalls are reported once a period, until the shutdown time") {
  Table table;
  Settings settings;
  settings.stall_shutdown = 90s;
  StallInspector inspector(settings);
  const std::vector ranks{4, 5, 9};
  for (int i = 0; i < 7; ++i) table.receive(0, request(cat("t", i)));
  table.receive(1, request("t0"));
  table.receive(0, request("young"), kStart + 59s);

  CHECK(inspector.due(kStart) == kStart + 60s);
  const StallReport warning = inspector.report_unmatched(table.matcher, ranks, kStart + 60s);
  CHECK_FALSE(warning.fatal);
  CHECK(warning.text.ends_with(
      "Missing ranks:\n5: [t1, t2, t3, t4, t5, t6]\n9: [t0, t1, t2, t3, t4, t5 ...]"));
  CHECK(inspector.due(kStart) == kStart + 90s);
  const StallReport end = inspector.report_unmatched(table.matcher, ranks, kStart + 90s);
  CHECK(end.fatal);
  CHECK_THAT(end.text, mentions("\n9!: ["));

  settings.stall_warning = 0s;
  CHECK(StallInspector(settings).due(kStart) == kNever);
}
