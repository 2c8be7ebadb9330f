#include <algorithm>
#include <csignal>
#include <random>
#include <utility>

#include "common/lines.h"
#include "common/text.h"
#include "config/hosts/host_list.h"
#include "launcher/policy/placement.h"
#include "launcher/policy/static_policy.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

using Seconds = StaticPolicy::Seconds;

Placement placed(const std::string& hosts, std::optional<int> np = {}, std::vector<int> gpus = {}) {
  JobSpec spec{.np = np, .hosts = parse_host_list(hosts)};
  apply_slot_counts(spec);
  gpus.resize(spec.hosts.size());
  return place(spec, gpus);
}

std::string counts(const Placement& placement) {
  std::vector<size_t> sizes;
  sizes.reserve(placement.ranks_on.size());
  for (const auto& ranks : placement.ranks_on) sizes.push_back(ranks.size());
  return join(sizes, " ");
}

TEST_CASE("ranks fill one host before the next") {
  CHECK(placed("a:1,b:3,c:2").slots == std::vector<RankSlot>{{0, 0, 1, 0, 3},
                                                             {1, 0, 3, 1, 3},
                                                             {1, 1, 3, 0, 2},
                                                             {1, 2, 3, 0, 1},
                                                             {2, 0, 2, 2, 3},
                                                             {2, 1, 2, 1, 2}});
  CHECK(counts(placed("a:4,b:4,c:4", 5)) == "4 1");
}

TEST_CASE("a host without a count takes its GPUs, else a share of np, else one slot") {
  CHECK(counts(placed("a,b", {}, {8, 4})) == "8 4");
  CHECK(counts(placed("a,b", 9, {8, 4})) == "8 1");
  CHECK(counts(placed("a,b,c", 8)) == "3 3 2");
  CHECK(counts(placed("a:2,b,c", 9, {0, 4, 0})) == "2 4 3");
  CHECK(counts(placed("a,b:2", 2)) == "0 2");
  CHECK(counts(placed("a,b")) == "1 1");
  CHECK(placed("a,b,c", 8).warning.empty());
}

TEST_CASE("extra ranks are spread in proportion to the slots") {
  CHECK(counts(placed("a:4,b:4", 16)) == "8 8");
  CHECK(counts(placed("a:1,b:3", 6)) == "2 4");
  CHECK(counts(placed("a:1,b:4", 6)) == "1 5");
  CHECK_THAT(placed("a:4,b:4", 16, {8, 4}).warning,
             mentions("16 ranks for 8 slots") && mentions("than GPUs on b (4 GPUs)"));
  JobSpec strict{.np = 3, .hosts = parse_host_list("a:1,b:1"), .oversubscribe = false};
  CHECK_THROWS_WITH(apply_slot_counts(strict), mentions("3 ranks do not fit in 2 slots"));
  CHECK_THROWS_WITH(placed("a:1", 5000), mentions("limit of 4096"));
}

TEST_CASE("output is cut into the same lines wherever the reads fall") {
  const std::string stream = "one\ntwo\r\n\n10%\r20%\rtail";
  for (size_t cut = 0; cut <= stream.size(); ++cut) {
    LineSplitter splitter;
    std::string lines = splitter.feed(stream.substr(0, cut), ">");
    lines += splitter.feed(stream.substr(cut), ">");
    CHECK(lines + splitter.finish(">") == ">one\n>two\r\n>\n>10%\r>20%\r>tail\n");
  }
  CHECK(LineSplitter().feed(std::string(LineSplitter::kMaxLineBytes, 'x'), ">").size() ==
        LineSplitter::kMaxLineBytes + 2);
}

// Three ranks: 0 and 1 on a, and 2 on b.
struct Bench : StaticPolicy::Effects {
  void assign_all(uint64_t generation) override { log.push_back(cat("assign ", generation)); }
  void gather_all(std::vector<std::string> all) override {
    log.push_back("gather " + join(all, ""));
  }
  void refuse(int rank, const std::string& text) override {
    log.push_back(cat("refuse ", rank));
    reason = text;
  }
  void abort_all(const std::string& text) override {
    log.emplace_back("abort");
    reason = text;
  }
  void signal(int rank, int number) override { log.push_back(cat(signal_name(number), ' ', rank)); }
  void warn(const std::string& text) override { warning = text; }

  // The effects since the last call.
  std::string effects() { return join(std::exchange(log, {})); }
  void form() {
    for (int rank = 0; rank < 3; ++rank) meeting.joined(rank, 1);
    REQUIRE(effects() == "assign 1");
  }
  std::string at_next_deadline() {
    job.tick(now = job.deadline().value());
    return effects();
  }

  Placement placement = placed("a:2,b:1");
  StaticPolicy job{placement, Seconds(30), *this};
  RendezvousState& meeting = job.rendezvous();
  Seconds now{100};
  std::vector<std::string> log;
  std::string reason;
  std::string warning;
};

TEST_CASE_METHOD(Bench, "ranks that finish stop nobody") {
  form();
  job.exited(2, {}, now);
  job.host_lost(1, "gone", now);
  CHECK(effects().empty());
  CHECK_FALSE(job.deadline());
  job.exited(0, {}, now);
  job.exited(1, {}, now);
  CHECK((job.over() && job.outcome().status == 0));
}

TEST_CASE_METHOD(Bench, "a failure brings Abort, SIGTERM, SIGKILL and at last the end") {
  job.exited(2, {.signal = SIGSEGV}, now);
  CHECK(effects() == "abort");
  CHECK(at_next_deadline() == "SIGTERM 0, SIGTERM 1");
  CHECK(now == Seconds(101));
  job.exited(0, {.signal = SIGTERM}, now);
  CHECK(at_next_deadline().empty());
  CHECK_THAT(warning, mentions("SIGSEGV") && mentions("grace period for rank 1 on a"));
  CHECK(at_next_deadline() == "SIGKILL 1");
  CHECK(now == Seconds(131));
  at_next_deadline();
  CHECK(job.over());
  CHECK(job.outcome().status == 139);
  CHECK(job.outcome().report == "rank 2 on b was killed by SIGSEGV");
}

TEST_CASE_METHOD(Bench, "the chain of blame leads to the first failure") {
  form();
  meeting.lost_peer(0, 1, 1);
  job.exited(0, {1}, now);
  meeting.lost_peer(1, 1, 2);
  job.exited(1, {1}, now);
  CHECK(at_next_deadline() == "abort");
  SECTION("which exits with its own status") {
    meeting.lost_peer(2, 1, 0);
    job.exited(2, {42}, now);
    CHECK(job.outcome().status == 42);
    CHECK(job.outcome().rank == 2);
  }
  SECTION("which had merely finished") {
    job.exited(2, {}, now);
    CHECK(job.outcome().status == 1);
    CHECK_THAT(job.outcome().report, mentions("rank 2 on b left the job early"));
  }
  SECTION("which still runs, and dies of our own signal") {
    CHECK(at_next_deadline() == "SIGTERM 2");
    job.exited(2, {.signal = SIGTERM}, now);
    CHECK(job.outcome().status == 1);
    CHECK_THAT(job.outcome().report, mentions("rank 2 on b left the job early"));
  }
  SECTION("whose host is lost") {
    job.host_lost(1, "silence", now);
    CHECK(job.outcome().status == 125);
    CHECK(job.outcome().report == "lost the host b: silence");
  }
}

TEST_CASE_METHOD(Bench, "blame from an earlier generation is forgotten") {
  form();
  meeting.lost_peer(0, 1, 1);
  for (int rank = 0; rank < 3; ++rank) meeting.joined(rank, 2);
  meeting.lost_peer(0, 1, 2);
  job.exited(0, {5}, now);
  CHECK(job.outcome().report == "rank 0 on a exited with status 5");
}

TEST_CASE_METHOD(Bench, "an interruption allows the grace period, and a second Ctrl-C does not") {
  job.interrupted(SIGINT, "stopped", now);
  CHECK(effects() == "SIGINT 0, SIGINT 1, SIGINT 2");
  job.exited(0, {1}, now);
  job.interrupted(SIGTERM, "again", now);
  CHECK(effects().empty());
  CHECK(job.deadline() == now + Seconds(30));
  job.interrupted(SIGINT, "again", now);
  CHECK(effects() == "SIGKILL 1, SIGKILL 2");
  CHECK(job.outcome().status == 130);
}

TEST_CASE_METHOD(Bench, "an exchange ends by data or by a departure") {
  form();
  for (const int rank : {2, 0, 1}) meeting.contributed(rank, 1, cat(rank));
  CHECK(effects() == "gather 012");
  meeting.contributed(0, 1, "");
  meeting.withdrew(2, 1);
  meeting.contributed(1, 1, "");
  CHECK(effects() == "refuse 0, refuse 1");
  CHECK_THAT(reason, mentions("rank 2 on b left"));
}

// What a worker would see of the rendezvous.
struct Workers : RendezvousState::Effects {
  enum State { idle, joining, member, exchanging, gone };

  void assign_all(uint64_t) override { answer_all(joining); }
  void gather_all(std::vector<std::string>) override { answer_all(exchanging); }
  void refuse(int rank, const std::string&) override {
    REQUIRE((states[rank] == joining || states[rank] == exchanging));
    states[rank] = idle;
  }
  void answer_all(State asked) {
    REQUIRE(count(asked) == 3);
    states.assign(3, member);
    ++answers;
  }
  [[nodiscard]] int64_t count(State state) const { return std::ranges::count(states, state); }

  std::vector<State> states{3, idle};
  int answers = 0;
};

TEST_CASE("in no history does a rank wait for one that cannot come") {
  const Placement placement = placed("a:3");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int answers = 0;
  for (int history = 0; history < 1000; ++history) {
    Workers workers;
    RendezvousState meeting(placement, workers);
    uint64_t connections[3] = {};
    for (int step = 0; step < 40; ++step) {
      const int rank = static_cast<int>(random() % 3);
      const auto dice = random() % 100;
      Workers::State& state = workers.states[rank];
      if (state == Workers::gone) continue;
      if (dice < 2) {
        state = Workers::gone;
        meeting.exited(rank, "exited");
      } else if (dice < 10) {
        state = Workers::idle;
        meeting.withdrew(rank, connections[rank]);
      } else if (state == Workers::idle || dice < 15) {
        state = Workers::joining;
        meeting.joined(rank, ++connections[rank]);
        meeting.withdrew(rank, connections[rank] - 1);
      } else if (state == Workers::member) {
        state = Workers::exchanging;
        meeting.contributed(rank, connections[rank], "");
      }
      const auto exchanging = workers.count(Workers::exchanging);
      const auto joining = workers.count(Workers::joining);
      REQUIRE((exchanging == 0 ||
               (exchanging < 3 && exchanging + workers.count(Workers::member) == 3)));
      REQUIRE((joining == 0 || (joining < 3 && workers.count(Workers::gone) == 0)));
    }
    answers += workers.answers;
  }
  CHECK(answers > 1000);
}

}  // namespace
}  // namespace hvd
