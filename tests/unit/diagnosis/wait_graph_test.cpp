#include "launcher/monitor/wait_graph.h"

#include <csignal>

#include "agent/sampling/python_state.h"
#include "common/strings.h"
#include "common/text.h"
#include "tests/unit/catch.h"
#include "tests/unit/diagnosis/samples.h"

using namespace hvd;
using pb::WorkerSample;

namespace {

// Hosts of four ranks, none of which waits yet.
struct TorchJob {
  explicit TorchJob(int size) : ranks(size) {
    for (int rank = 0; rank < size; ++rank) {
      if (rank % 4 == 0) placement.host_names.push_back(cat('h', rank / 4));
      placement.slots.push_back({.host = rank / 4});
      WorkerSample& sample = ranks[rank].latest.emplace();
      sample.set_phase(WorkerSample::RUNNING);
      sample.mutable_torch()->set_rank(rank);
      sample.mutable_torch()->set_size(size);
    }
  }

  WorkerSample& operator[](int rank) { return *ranks[rank].latest; }

  static pb::TorchCall& set(WorkerSample::Operation& operation, const char* name, int sequence) {
    operation.set_name(name);
    operation.set_age(61);
    operation.mutable_call()->set_sequence(sequence);
    return *operation.mutable_call();
  }
  pb::TorchCall& waits(int rank, const char* name, int sequence = 0) {
    return set(*(*this)[rank].add_pending(), name, sequence);
  }

  [[nodiscard]] std::string report() const { return torch_stall_report(ranks, placement, 30); }

  std::vector<RankSamples> ranks;
  Placement placement;
};

}  // namespace

TEST_CASE("one guilty rank of thousands takes two lines, and the stacks are merged") {
  TorchJob job(4096);
  for (int rank = 0; rank < 4096; ++rank) {
    if (rank != 77) job.waits(rank, "all_reduce", 5);
    set_stack(job[rank], {{"train.py", rank == 77 ? 3 : 9, "step"}});
  }
  const std::vector<std::string> lines = split(job.report(), '\n');
  REQUIRE(lines.size() == 7);
  CHECK_THAT(lines[0],
             mentions("all_reduce #5 in the default group has waited 61 s on ranks 0-76, 78-4095"));
  CHECK(lines[1] == "  rank 77 on h19: busy elsewhere, at train.py:3 in step");
}

TEST_CASE("a long chain ends at the rank that waits for nobody, and a long cycle is cut short") {
  TorchJob job(1000);
  for (int rank = 0; rank < 999; ++rank) job.waits(rank, "recv").add_peers(rank + 1);
  CHECK(split(job.report(), '\n')[1] == "  rank 999 on h249: busy elsewhere");
  CHECK(split(job.report(), '\n').size() < 12);
  job.waits(999, "recv").add_peers(500);
  CHECK(split(job.report(), '\n')[1] ==
        "  rank 500 on h125: waits for rank 501 in recv from rank 501");
  CHECK(job.report().ends_with("and 492 more"));
}

TEST_CASE("what the last rank has done decides whether it is blamed") {
  TorchJob job(3);
  for (const int rank : {0, 1}) job.waits(rank, "all_reduce", 5).set_shapes("Float[3]");
  SECTION("other shapes") {
    job.waits(2, "all_reduce", 5).set_shapes("Float[4]");
    CHECK_THAT(job.report(),
               mentions("rank 2 on h0: made a different call, all_reduce #5 (Float[4])"));
  }
  SECTION("another call, which did not wait") {
    TorchJob::set(*job[2].add_recent(), "broadcast", 5);
    CHECK_THAT(job.report(), mentions("broadcast #5 in the default group, and has gone on"));
  }
  SECTION("the same call") {
    job.waits(2, "all_reduce", 5).set_shapes("Float[3]");
    CHECK_THAT(job.report(), mentions("All its ranks have reached it"));
    CHECK(is_torch_stall_unexplained(job.ranks, job.placement, 30));
  }
  SECTION("an asynchronous call in another group, which does not hold it up") {
    pb::TorchCall& call = job.waits(2, "barrier", 1);
    call.set_group("1");
    call.set_in_background(true);
    CHECK_THAT(job.report(), mentions("for\n  rank 2 on h0: busy elsewhere"));
  }
  SECTION("nothing, on a silent host") {
    job.ranks[2] = {.absence = "is on a host that does not answer"};
    CHECK_THAT(job.report(), mentions("rank 2 on h0: is on a host that does not answer"));
    CHECK_FALSE(is_torch_stall_unexplained(job.ranks, job.placement, 30));
  }
}

TEST_CASE("a script may number its ranks in its own way") {
  TorchJob job(3);
  for (int rank = 0; rank < 3; ++rank) job[rank].mutable_torch()->set_rank(2 - rank);
  job.waits(1, "recv").add_peers(0);
  CHECK_THAT(job.report(), mentions("for\n  rank 2 on h0: busy"));
  job[1].mutable_torch()->set_size(2);
  CHECK_THAT(job.report(), mentions("cannot be followed"));
}

TEST_CASE("a rank that evaluates at the end of an epoch has not run out of batches") {
  TorchJob job(2);
  job.waits(0, "all_reduce", 5);
  set_stack(job[0], {{"train.py", 12, "main"}});
  set_stack(job[1], {{"train.py", 15, "main"}});
  const auto add_loop = [&](int first, int last) {
    pb::Stack::Loop& loop = *job[0].mutable_stacks(0)->mutable_frames(0)->add_loops();
    loop.set_first_line(first);
    loop.set_last_line(last);
  };
  add_loop(11, 13);
  CHECK_THAT(job.report(), mentions("past the loop at train.py:11"));
  add_loop(10, 15);
  CHECK_THAT(job.report(), !mentions("batches"));
}

TEST_CASE("the calls of a state that has gone stale may have ended") {
  const std::string json =
      R"({"monitor": 7, "clock": 100, "looked": 100, "phase": "running", "pending": [{"name": "barrier", "age": 2}]})";
  CHECK(parse_python_state(json, 101).value().sample.pending(0).age() == 3);
  const WorkerSample late = parse_python_state(json, 200).value().sample;
  CHECK((late.pending().empty() && late.torch().holds_gil()));
}

TEST_CASE("an error is a secondary one only if a collective library has lost a peer") {
  const auto is_secondary = [](const std::string& file, const std::string& errors) {
    pb::Exited exited;
    describe_error(file, errors, exited);
    return exited.lost_peer();
  };
  const std::string gloo =
      "[gloo/transport/tcp/pair.cc:544] Connection closed by peer [10.0.0.1]:1";
  CHECK(is_secondary("", gloo));
  CHECK(is_secondary("", "ncclRemoteError: remote process exited or there was a network error"));
  CHECK_FALSE(is_secondary("", "[W101 socket.cpp] [c10d] failed to connect (Connection refused)"));
  pb::Exited crashed;
  crashed.set_signal(SIGSEGV);
  describe_error("", gloo, crashed);
  CHECK_FALSE(crashed.lost_peer());
  CHECK_FALSE(is_secondary("", "ConnectionResetError: Connection reset by peer"));
  CHECK_FALSE(is_secondary(R"({"message": {"message": "ValueError: x"}})", gloo));
}
