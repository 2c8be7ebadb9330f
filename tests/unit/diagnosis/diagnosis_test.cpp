#include "launcher/monitor/diagnosis.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "agent/sampling/worker_sampler.h"
#include "common/io.h"
#include "common/text.h"
#include "runtime/engine/tracing/flight_recorder.h"
#include "tests/unit/catch.h"
#include "tests/unit/diagnosis/samples.h"

using namespace hvd;
using pb::WorkerSample;

namespace {

void set(WorkerSample::Operation& operation, const std::string& name, double age,
         uint64_t context_id = 0) {
  operation.set_name(name);
  operation.set_age(age);
  operation.set_set(context_id);
}

// Two hosts of three ranks, all waiting for one operation.
struct Stall {
  Placement placement{{"a", "b"}, {}, {{0}, {0}, {0}, {1}, {1}, {1}}};
  std::vector<RankSamples> ranks{6};

  Stall() {
    for (RankSamples& rank : ranks) {
      rank.latest.emplace().set_phase(WorkerSample::RUNNING);
      set(*rank.latest->add_pending(), "allreduce.loss", 61);
      set(*rank.latest->add_recent(), "allreduce.grad", 62);
      set_stack(*rank.latest, {{"train.py", 9, "step"}});
    }
  }
  WorkerSample& operator[](int rank) { return *ranks[rank].latest; }
  [[nodiscard]] std::string report() const { return stall_report(ranks, placement); }
};

}  // namespace

TEST_CASE("the last call of a stopped rank is no stall while the others work") {
  Stall job;
  job[0].set_stopped(true);
  for (int rank = 1; rank < 6; ++rank) job[rank].clear_pending();
  CHECK(job.report().empty());
}

TEST_CASE("a report names the operation, who is missing and what they did, and merges stacks") {
  Stall job;
  for (const int rank : {1, 4}) {
    job[rank].clear_pending();
    set_stack(job[rank], {{"data.py", 3, "load"}, {"train.py", 7, "step"}});
  }
  CHECK(job.report() == R"('allreduce.loss' has waited 61 s on ranks 0, 2-3, 5 on a, b for
  ranks 1, 4 on a, b: running; last finished 'allreduce.grad' 62 s ago
Python stacks, innermost call first:
  ranks 1, 4 on a, b:
  > File "data.py", line 3 in load
    File "train.py", line 7 in step
  ranks 0, 2-3, 5 on a, b:
  > File "train.py", line 9 in step)");
}

TEST_CASE("each reason for a stall is told apart") {
  Stall job;
  SECTION("none but the network") {
    CHECK_THAT(job.report(), mentions("All its ranks have reached it"));
  }
  SECTION("another name, even on the first rank and for longer") {
    set(*job[0].mutable_pending(0), "allreduce.los", 70);
    CHECK_THAT(job.report(), mentions("rank 0 on a: waiting for 'allreduce.los' instead"));
    CHECK_THAT(job.report(), mentions("different names"));
  }
  SECTION("a stop") {
    job[2].set_stopped(true);
    CHECK_THAT(job.report(), mentions("rank 2 on a: stopped by a signal"));
  }
  SECTION("a stop after joining") {
    set(*job[2].mutable_pending(0), "join", 500);
    job[2].set_stopped(true);
    CHECK_THAT(job.report(), mentions("rank 2 on a: stopped by a signal"));
  }
  SECTION("a silent host") {
    job.ranks[5] = {.absence = "does not answer"};
    CHECK_THAT(job.report(), mentions("rank 5 on b: does not answer"));
  }
  SECTION("init") {
    for (int rank = 0; rank < 6; ++rank) {
      job[rank].Clear();
      job[rank].set_phase(rank == 3 ? WorkerSample::BEFORE_INIT : WorkerSample::IN_INIT);
      job[rank].set_phase_age(60);
    }
    CHECK(job.report() ==
          "init() has waited 60 s on ranks 0-2, 4-5 on a, b for\n"
          "  rank 3 on b: has not called init()");
  }
}

TEST_CASE("neither ranks that have joined nor those outside the set are missing") {
  Stall job;
  set(*job[0].mutable_pending(0), "join", 500);
  job[1].clear_pending();
  CHECK(longest_wait(job.ranks) == 61);
  CHECK_THAT(job.report(), mentions("for\n  rank 1 on a: running"));

  for (int rank = 0; rank < 6; ++rank) job[rank].clear_pending();
  CHECK(job.report().empty());
  for (const int rank : {3, 4}) job[rank].add_sets(7);
  set(*job[3].add_pending(), "barrier.x", 61, 7);
  job.ranks[0] = {.absence = "exited with status 0"};
  CHECK_THAT(job.report(), !mentions("exited"));
  CHECK_THAT(job.report(), mentions("on rank 3 on b for\n  rank 4 on b: running"));
}

TEST_CASE("the straggler is the rank that the others wait for") {
  Stall job;
  for (RankSamples& rank : job.ranks) {
    rank.earlier.emplace();
    rank.latest->set_clock(2);
    rank.latest->set_operations(50);
    rank.latest->set_waited(1);
  }
  CHECK(summarize(job.ranks[0]).operations_per_second == 25);
  CHECK(summarize(job.ranks[0]).waiting_fraction == 0.5);
  job[4].set_waited(0.8);
  CHECK_FALSE(find_straggler(job.ranks));
  job[4].set_waited(0.1);
  CHECK(find_straggler(job.ranks) == 4);
}

TEST_CASE("an agent reads what a worker records, and an old pending operation is never lost") {
  WorkerSampler sampler;
  CHECK(sampler.take_sample({}).phase() == WorkerSample::BEFORE_INIT);
  const Fd file =
      open_file(path_for_others(sampler.files().at(flight_recorder::kBufferVariable)), O_RDWR);
  void* memory = ::mmap(nullptr, sizeof(flight_recorder::Buffer), PROT_READ | PROT_WRITE,
                        MAP_SHARED, file.get(), 0);
  REQUIRE(memory != MAP_FAILED);
  FlightRecorder recorder(static_cast<flight_recorder::Buffer*>(memory));
  recorder.enter(flight_recorder::Phase::running);
  recorder.set_membership(7, true);
  const std::string long_name(200, 'x');
  recorder.begin(7, long_name + "1");
  recorder.begin(7, long_name + "2");
  for (int i = 0; i < 2000; ++i) recorder.end(recorder.begin(0, cat("op", i)));

  const WorkerSample sample = sampler.take_sample({});
  CHECK(sample.phase() == WorkerSample::RUNNING);
  CHECK(sample.operations() == 2000);
  CHECK(sample.sets(0) == 7);
  REQUIRE(sample.pending_size() == 2);
  CHECK(sample.pending(0).set() == 7);
  CHECK(sample.pending(0).name() != sample.pending(1).name());
  CHECK(sample.recent(0).name() == "op1999");

  // A stray write in the worker damages the flight recorder.
  auto& damaged = *static_cast<flight_recorder::Buffer*>(memory);
  damaged.phase_since = INT64_MIN;
  CHECK(sampler.take_sample({}).phase_age() > 9e9);
  damaged.phase = flight_recorder::Phase{77};
  CHECK(sampler.take_sample({}).phase() == WorkerSample::BEFORE_INIT);
  ::munmap(memory, sizeof(flight_recorder::Buffer));
}
