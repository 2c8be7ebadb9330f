#include <array>

#include "common/strings.h"
#include "common/text.h"
#include "tests/unit/catch.h"
#include "tests/unit/launcher/simulator.h"

namespace hvd {
namespace {

using Cooldown = JobSpec::Elastic::Cooldown;

ElasticPolicy::Options options(int np, int min_np, int max_np = kMaxRanks) {
  return {.np = np,
          .min_np = min_np,
          .max_np = max_np,
          .timeout = Seconds(100),
          .straggler_timeout = Simulator::kStallShutdown};
}

// As in "2 1 2".
std::string sizes(const Simulator& world) {
  std::vector<int> all;
  all.reserve(world.generations.size());
  for (const Generation& generation : world.generations) all.push_back(generation.placement.size());
  return join(all, " ");
}

std::string said(const Simulator& world) {
  return join(world.lines, "\n");
}

TEST_CASE("a failed worker is replaced in its slot, and its neighbours keep theirs") {
  Simulator world(options(3, 1), 1, 40);
  world.offer(0, 3);
  world.at(10, [&] { world.kill(0); });
  CHECK(world.run().status == 0);
  REQUIRE(sizes(world) == "3 2 3");
  CHECK(world.generations[2].workers == std::vector{1, 2, 3});
  CHECK(world.generations[2].placement.slots[2] == RankSlot{0, 0, 3, 0, 1});
  CHECK_THAT(said(world), mentions("size 3 -> 2 in ") &&
                              mentions("rank 0 on h0 was killed by SIGKILL") &&
                              mentions("1 worker joined on h0"));
}

TEST_CASE("hosts come and go without a rollback, and only newcomers need the state") {
  Simulator world(options(1, 1, 4), 1, 80);
  world.offer(0, 2);
  world.at(10, [&] { world.offer(1, 2); });
  world.at(30, [&] { world.offer(0, 1); });
  world.at(60, [&] { world.drain(1); });
  CHECK(world.run().status == 0);
  REQUIRE(sizes(world) == "2 4 3 1");
  CHECK(world.rollbacks == 0);
  CHECK(world.generations[1].synchronise);
  CHECK_FALSE(world.generations[2].synchronise);
  CHECK_THAT(said(world), mentions("h0 now has 1 slot") && mentions("h1 was told to stop"));
}

TEST_CASE("the last host with the state hands it over before it leaves") {
  Simulator world(options(2, 2), 1, 40);
  world.offer(0, 2);
  world.at(10, [&] { world.offer(0, 0); });
  world.at(50, [&] { world.offer(1, 2); });
  CHECK(world.run().status == 0);
  CHECK(sizes(world) == "2 3 2");
  CHECK(world.rollbacks == 0);
  CHECK_THAT(said(world), mentions("waiting for 2 workers, with 0 so far: h0 is no longer listed"));
}

TEST_CASE("a lost host stays out, unless there is a cooldown") {
  const bool cools = GENERATE(false, true);
  ElasticPolicy::Options given = options(2, 1);
  if (cools) given.hosts.cooldown = Cooldown{5, 100};
  Simulator world(given, 1, 80);
  world.offer(0, 1);
  world.offer(1, 1);
  world.at(10, [&] { world.lose(0); });
  CHECK(world.run().status == 0);
  CHECK(sizes(world) == (cools ? "2 1 2" : "2 1"));
  CHECK_THAT(said(world), mentions(cools ? "silence (blacklisted for 1" : "silence (blacklisted)"));
}

TEST_CASE("a host that keeps failing is blacklisted, unless the job needs it") {
  Simulator world(options(2, 1), 1, 60);
  world.offer(0, 1);
  world.offer(1, 1);
  world.broken = {1};
  CHECK(world.run().status == 0);
  CHECK(world.processes.size() == 1 + HostTable::kMaxFailures);
  CHECK_THAT(said(world), mentions("h1 keeps failing, so it is blacklisted"));

  Simulator needy(options(2, 2), 1, 60);
  needy.offer(0, 1);
  needy.offer(1, 1);
  needy.broken = {1};
  needy.at(40, [&] { needy.broken.clear(); });
  CHECK(needy.run().status == 0);
  CHECK_THAT(said(needy), !mentions("blacklisted"));
}

TEST_CASE("a host that cannot be reached keeps no spare one waiting, and is tried again") {
  Simulator world(options(1, 1, 2), 1, 100);
  for (const int host : {0, 1}) world.offer(host, 1);
  world.unreachable = {0};
  world.at(30, [&] { world.unreachable.clear(); });
  CHECK(world.run().status == 0);
  CHECK(sizes(world) == "1 2");
  CHECK(std::ranges::count(world.lines, "cannot use h0 for now: no route") == 1);
}

TEST_CASE("a host that loses the others is dropped, with at most one that is innocent") {
  const int hosts = GENERATE(2, 3, 6);
  for (int seed = 0; seed < 60; ++seed) {
    Simulator world(options(hosts, 1), seed, 30);
    for (int host = 0; host < hosts; ++host) world.offer(host, 2);
    world.at(15, [&] { world.isolated = {seed % hosts}; });
    INFO(hosts << " hosts, seed " << seed);
    REQUIRE(world.run().status == 0);
    CHECK(world.generations.back().placement.size() >= 2 * (hosts - 2));
    CHECK(world.generations.size() <= 5);
  }
}

TEST_CASE("the only host with the state stays when newcomers cannot reach it") {
  Simulator world(options(2, 1), 1, 60);
  world.offer(0, 2);
  world.isolated = {1};
  world.at(10, [&] { world.offer(1, 2); });
  CHECK(world.run().status == 0);
  CHECK(sizes(world) == "2 4 4 2");
  CHECK_THAT(said(world), mentions("h1 is blacklisted") && !mentions("h0 is blacklisted"));
}

TEST_CASE("a job fails if its state cannot be handed over") {
  Simulator world(options(2, 2), 1, 60);
  world.offer(0, 2);
  world.isolated = {0};
  world.at(10, [&] { world.offer(0, 0); });
  world.at(20, [&] { world.offer(1, 2); });
  CHECK_THAT(world.run().report, mentions("lost touch") && mentions("without a commit"));
}

TEST_CASE("a worker that hangs is evicted soon after the stall shutdown") {
  Simulator world(options(3, 2), 1, 30);
  world.offer(0, 3);
  world.at(10, [&] { world.hang(1); });
  world.at(10 + Simulator::kStallShutdown.count() + 8,
           [&] { CHECK(world.generations.size() > 1); });
  CHECK(world.run().status == 0);
  CHECK(sizes(world) == "3 2 3");
  CHECK_THAT(said(world), mentions("rank 1 on h0 was evicted, because it hung"));
}

TEST_CASE("a job fails when going on is pointless, and says why") {
  ElasticPolicy::Options given = options(2, 1);
  const auto outcome = [&](const std::function<void(Simulator&)>& arrange) {
    Simulator world(given, 1, 50);
    world.offer(0, 2);
    arrange(world);
    const Outcome ended = world.run();
    return cat(ended.status, ' ', ended.report, " after ", world.processes.size(), " starts");
  };
  CHECK_THAT(outcome([](Simulator& world) { world.broken = {0}; }),
             mentions("3 the new worker in slot") && mentions("after 2 starts"));
  CHECK_THAT(outcome([](Simulator& world) { world.step_that_crashes = 5; }),
             mentions("7 rank ") && mentions("no worker with the job's state is left"));
  CHECK_THAT(outcome([](Simulator& world) { world.offer(0, 1); }),
             mentions("125 the job cannot get 2 slots to start within 100 s"));
  given.min_np = 2;
  CHECK_THAT(outcome([](Simulator& world) { world.step_that_crashes = 5; }),
             mentions("7 rank 1 on h0 exited") && mentions("failed 5 times without a commit"));
  CHECK_THAT(outcome([](Simulator& world) { world.at(10, [&] { world.offer(0, 1); }); }),
             mentions("h0 now has 1 slot; the job cannot get 2 workers within 100 s"));
  given.reset_limit = 0;
  CHECK_THAT(outcome([](Simulator& world) { world.at(10, [&] { world.kill(1); }); }),
             mentions("137 rank 1 on h0") && mentions("limit of 0 resets"));
}

void add_faults(Simulator& world, int hosts, bool gentle) {
  double time = 0;
  for (int faults = world.pick(12); faults > 0; --faults) {
    // Often at the same moment as the one before.
    time += world.pick(3) == 0 ? world.pick(10) * 0.01 : world.pick(1000) * 0.01;
    world.at(time, [&world, hosts, gentle] {
      const int host = world.pick(hosts);
      const int kind = world.pick(gentle ? 8 : 21);
      if (kind < 7) return world.offer(host, world.pick(4));
      if (kind < 8) return world.drain(host);
      if (kind < 14) return world.kill(world.any_worker());
      if (kind < 16) return world.hang(world.any_worker());
      if (kind < 18) return world.lose(host);
      if (world.pick(20) == 0) return world.interrupt();
      std::set<int>& afflicted =
          *std::array{&world.broken, &world.unreachable, &world.isolated}.at(kind - 18);
      if (afflicted.erase(host) == 0) afflicted.insert(host);
    });
  }
  if (gentle || world.pick(3) > 0) return;
  world.kills_in_commit = 4;
  world.kills_in_recovery = 4;
}

TEST_CASE("10,000 random histories keep every invariant") {
  std::map<std::string, int> seen;
  for (uint64_t seed = 0; seed < 10'000; ++seed) {
    std::mt19937_64 random(~seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    const int np = 1 + below(4);
    ElasticPolicy::Options given = options(np, 1 + below(np), np + below(5));
    if (below(2) == 0) given.hosts.cooldown = Cooldown{1, 20};
    if (below(10) == 0) given.reset_limit = below(4);
    Simulator world(given, seed, 30);
    const int hosts = 1 + below(4);
    for (int host = 0; host < hosts; ++host) world.offer(host, 1 + below(3));
    const bool gentle = below(4) == 0;
    add_faults(world, hosts, gentle);
    try {
      const Outcome outcome = world.run();
      if (gentle && outcome.status == 0 && world.rollbacks > 0) throw std::logic_error("rollback");
      const std::string story = cat(said(world), '\n', outcome.report);
      ++seen[outcome.status == 0 ? "success" : "failure"];
      for (const char* words :
           {"evicted", "keeps failing", "lost the host", "state is left", "cannot get",
            "is used up", "told to stop", "joined on", "lost touch"}) {
        seen[words] += contains(story, words) ? 1 : 0;
      }
    } catch (const std::logic_error& broken) {
      FAIL("seed " << seed << " breaks the rule that " << broken.what() << ":\n" << said(world));
    }
  }
  // The histories must reach what the invariants are about.
  CHECK(seen["success"] > 5000);
  for (const auto& [words, count] : seen) {
    INFO(words);
    CHECK(count > 50);
  }
}

}  // namespace
}  // namespace hvd
