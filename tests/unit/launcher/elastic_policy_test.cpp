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
          .rejoin_timeout = Simulator::kStallShutdown};
}

// As in "2 1 2".
std::string sizes(const Simulator& sim) {
  std::vector<int> all;
  all.reserve(sim.generations.size());
  for (const Generation& generation : sim.generations) all.push_back(generation.placement.size());
  return join(all, " ");
}

std::string said(const Simulator& sim) {
  return join(sim.lines, "\n");
}

TEST_CASE("a failed worker is replaced in its slot, and its neighbours keep theirs") {
  Simulator sim(options(3, 1), 1, 40);
  sim.offer(0, 3);
  sim.at(10, [&] { sim.kill(0); });
  CHECK(sim.run().status == 0);
  REQUIRE(sizes(sim) == "3 2 3");
  CHECK(sim.generations[2].workers == std::vector{1, 2, 3});
  CHECK(sim.generations[2].placement.slots[2] ==
        RankSlot{.host = 0, .local_rank = 0, .local_size = 3, .cross_rank = 0, .cross_size = 1});
  CHECK_THAT(said(sim), mentions("size 3 -> 2 in ") &&
                            mentions("rank 0 on h0 was killed by SIGKILL") &&
                            mentions("1 worker joined on h0"));
}

TEST_CASE("a slow host stays out until the others fall short") {
  Simulator sim(options(2, 2), 1, 80);
  for (const int host : {0, 1, 2}) sim.offer(host, 1);
  sim.at(10, [&] { sim.find_slow(2); });
  sim.at(20, [&] { sim.offer(2, 1); });
  sim.at(40, [&] {
    CHECK(sizes(sim) == "3 2");
    sim.offer(1, 0);
  });
  CHECK(sim.run().status == 0);
  CHECK_THAT(said(sim), mentions("h2 is slow") && mentions("h2 is taken back"));
}

TEST_CASE("hosts come and go without a rollback, and only newcomers need the state") {
  Simulator sim(options(1, 1, 4), 1, 80);
  sim.offer(0, 2);
  sim.at(10, [&] { sim.offer(1, 2); });
  sim.at(30, [&] { sim.offer(0, 1); });
  sim.at(60, [&] { sim.drain(1); });
  CHECK(sim.run().status == 0);
  REQUIRE(sizes(sim) == "2 4 3 1 3");
  CHECK(sim.rollbacks == 0);
  CHECK(sim.generations[1].synchronise);
  CHECK_FALSE(sim.generations[2].synchronise);
  CHECK_THAT(said(sim), mentions("h0 now has 1 slot") && mentions("h1 was told to stop"));
}

TEST_CASE("the last host with the state hands it over before it leaves") {
  Simulator sim(options(2, 2), 1, 40);
  sim.offer(0, 2);
  sim.at(10, [&] { sim.offer(0, 0); });
  sim.at(50, [&] { sim.offer(1, 2); });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "2 3 2");
  CHECK(sim.rollbacks == 0);
  CHECK_THAT(said(sim), mentions("waiting for 2 workers, with 0 so far: h0 is no longer listed"));
}

TEST_CASE("a lost host returns, but one that is lost again and again only after a cooldown") {
  const bool cools = GENERATE(false, true);
  ElasticPolicy::Options given = options(2, 1);
  if (cools) given.hosts.cooldown = Cooldown{5, 10};
  Simulator sim(given, 1, 200);
  sim.offer(0, 1);
  sim.offer(1, 1);
  for (const int time : {10, 60, 110}) sim.at(time, [&] { sim.lose(0); });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == (cools ? "2 1 2 1 2 1 2" : "2 1 2 1 2 1"));
  CHECK_THAT(said(sim), mentions("silence (blacklisted for 10 s)"));
  CHECK(contains(said(sim), "silence (blacklisted)") == !cools);
}

TEST_CASE("a preempted worker's status 0 is not the job's") {
  const int hosts = GENERATE(1, 2);
  for (int seed = 0; seed < 50; ++seed) {
    Simulator sim(options(2, 2), seed, 40);
    for (int host = 0; host < hosts; ++host) sim.offer(host, 2);
    sim.at(15, [&] { sim.preempt(0); });
    INFO(hosts << " hosts, seed " << seed << ": " << said(sim));
    const Outcome outcome = sim.run();
    CHECK((hosts == 2 ? outcome.status == 0 : outcome.status != 0));
  }
}

TEST_CASE("a job outlives a restart of all its standing agents, one after another") {
  Simulator sim(options(3, 2), 1, 120);
  for (int host = 0; host < 3; ++host) {
    sim.offer(host, 1);
    sim.at(10 + 30 * host, [&sim, host] { sim.drain(host); });
  }
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "3 2 3 2 3 2 3");
  CHECK(sim.rollbacks == 0);
}

TEST_CASE("a host that keeps failing is blacklisted, unless the job needs it") {
  Simulator sim(options(2, 1), 1, 60);
  sim.offer(0, 1);
  sim.offer(1, 1);
  sim.broken = {1};
  CHECK(sim.run().status == 0);
  CHECK(sim.processes.size() == 1 + HostTable::kMaxFailures);
  CHECK_THAT(said(sim), mentions("h1 keeps failing, so it is blacklisted"));

  Simulator needs_it(options(2, 2), 1, 60);
  needs_it.offer(0, 1);
  needs_it.offer(1, 1);
  needs_it.broken = {1};
  needs_it.at(40, [&] { needs_it.broken.clear(); });
  CHECK(needs_it.run().status == 0);
  CHECK_THAT(said(needs_it), !mentions("blacklisted"));
}

TEST_CASE("a host that cannot be reached keeps no spare one waiting, and is tried again") {
  Simulator sim(options(1, 1, 2), 1, 100);
  for (const int host : {0, 1}) sim.offer(host, 1);
  sim.unreachable = {0};
  sim.at(30, [&] { sim.unreachable.clear(); });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "1 2");
  CHECK(std::ranges::count(sim.lines, "cannot use h0 for now: no route") == 1);
}

TEST_CASE("an elastic job drops the hosts that are cut off, and never the majority") {
  const auto [hosts, minority] =
      GENERATE(table<int, int>({{3, 1}, {4, 1}, {9, 1}, {5, 2}, {7, 2}, {7, 3}}));
  for (int seed = 0; seed < 100; ++seed) {
    Simulator sim(options(hosts, 1), seed, 60);
    for (int host = 0; host < hosts; ++host) sim.offer(host, 1 + sim.pick(3));
    sim.at(20, [&sim, count = hosts, size = minority] {
      while (std::ssize(sim.split_off) < size) sim.split_off.insert(sim.pick(count));
    });
    const int status = sim.run().status;
    INFO(hosts << " hosts, seed " << seed << ", without " << join(sim.split_off) << ":\n"
               << said(sim));
    REQUIRE(status == 0);
    for (int host = 0; host < hosts; ++host) {
      CHECK(contains(said(sim), cat('h', host, " is cut off")) == sim.split_off.contains(host));
    }
  }
}

TEST_CASE("a host that was cut off is used again once the network is whole") {
  Simulator sim(options(3, 1), 1, 60);
  for (int host = 0; host < 3; ++host) sim.offer(host, 1);
  sim.at(15, [&] { sim.isolated = {0}; });
  sim.at(20, [&] { sim.isolated.clear(); });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "3 2 3");
  CHECK_THAT(said(sim),
             mentions("h0 is cut off from the other hosts, so it is blacklisted for 5 s"));
}

TEST_CASE("a spare host replaces one that is cut off, even if the job needs its slots") {
  Simulator sim(options(3, 3, 3), 1, 60);
  for (int host = 0; host < 4; ++host) sim.offer(host, 1);
  sim.at(15, [&] { sim.isolated = {1}; });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "3 3");
  CHECK(sim.generations.back().placement.ranks_on[1].empty());
}

TEST_CASE("of two hosts that lose each other, one is dropped after a second try") {
  for (int seed = 0; seed < 40; ++seed) {
    Simulator sim(options(4, 1), seed, 60);
    for (int host = 0; host < 2; ++host) sim.offer(host, 2);
    sim.at(15, [&] { sim.isolated = {0}; });
    REQUIRE(sim.run().status == 0);
    INFO("seed " << seed << ":\n" << said(sim));
    CHECK(sizes(sim).starts_with("4 4 2 4 2"));
    CHECK(contains(said(sim), "h0 is blacklisted") != contains(said(sim), "h1 is blacklisted"));
  }
}

TEST_CASE("the only host with the state stays when newcomers cannot reach it") {
  Simulator sim(options(2, 1), 1, 60);
  sim.offer(0, 2);
  sim.isolated = {0};
  sim.at(10, [&] {
    for (const int host : {1, 2}) sim.offer(host, 2);
  });
  CHECK(sim.run().status == 0);
  CHECK(sim.generations.back().placement.size() == 2);
  CHECK_THAT(said(sim), mentions("h1 is blacklisted") && !mentions("h0 is blacklisted"));
}

TEST_CASE("a job fails if its state cannot be handed over") {
  Simulator sim(options(2, 2), 1, 60);
  sim.offer(0, 2);
  sim.isolated = {0};
  sim.at(10, [&] { sim.offer(0, 0); });
  sim.at(20, [&] { sim.offer(1, 2); });
  CHECK_THAT(sim.run().report, mentions("lost touch") && mentions("no commit in 100 s"));
}

TEST_CASE("a worker that hangs is evicted soon after the stall shutdown") {
  Simulator sim(options(3, 2), 1, 30);
  sim.offer(0, 3);
  sim.at(10, [&] { sim.hang(1); });
  sim.at(10 + Simulator::kStallShutdown.count() + 8, [&] { CHECK(sim.generations.size() > 1); });
  CHECK(sim.run().status == 0);
  CHECK(sizes(sim) == "3 2 3");
  CHECK_THAT(said(sim), mentions("rank 1 on h0 was evicted, because it hung"));
}

TEST_CASE("a job fails when going on is pointless, and says why") {
  ElasticPolicy::Options given = options(2, 1);
  const auto outcome = [&](const std::function<void(Simulator&)>& arrange) {
    Simulator sim(given, 1, 50);
    sim.offer(0, 2);
    arrange(sim);
    const Outcome ended = sim.run();
    return cat(ended.status, ' ', ended.report, " after ", sim.processes.size(), " starts");
  };
  CHECK_THAT(outcome([](Simulator& sim) { sim.broken = {0}; }),
             mentions("3 the new worker in slot") && mentions("after 2 starts"));
  CHECK_THAT(outcome([](Simulator& sim) { sim.step_that_crashes = 5; }),
             mentions("7 rank ") && mentions("no worker with the job's state is left"));
  CHECK_THAT(outcome([](Simulator& sim) { sim.offer(0, 1); }),
             mentions("125 the job cannot get 2 slots to start within 100 s"));
  given.min_np = 2;
  CHECK_THAT(outcome([](Simulator& sim) { sim.step_that_crashes = 5; }),
             mentions("7 rank 1 on h0 exited") && mentions("failed 5 times without a commit"));
  CHECK_THAT(outcome([](Simulator& sim) { sim.at(10, [&] { sim.offer(0, 1); }); }),
             mentions("h0 now has 1 slot; the job cannot get 2 workers within 100 s"));
  given.reset_limit = 0;
  CHECK_THAT(outcome([](Simulator& sim) { sim.at(10, [&] { sim.kill(1); }); }),
             mentions("137 rank 1 on h0") && mentions("limit of 0 resets"));
}

TEST_CASE("a kill cuts short the grace period that an interrupt has only just begun") {
  Simulator sim(options(2, 1), 1, 100);
  sim.offer(0, 2);
  sim.at(10, [&] {
    for (Simulator::Process& process : sim.processes) process.hung = true;
    sim.interrupt();
  });
  sim.at(10, [&] { sim.kill_job(); });
  CHECK(sim.run().status == 143);
  CHECK(sim.now() < 11);
}

void add_faults(Simulator& sim, int hosts, bool gentle) {
  double time = 0;
  for (int faults = sim.pick(12); faults > 0; --faults) {
    // Often at the same moment as the one before.
    time += sim.pick(3) == 0 ? sim.pick(10) * 0.01 : sim.pick(1000) * 0.01;
    sim.at(time, [&sim, hosts, gentle] {
      const int host = sim.pick(hosts);
      const int kind = sim.pick(gentle ? 8 : 22);
      if (kind < 7) return sim.offer(host, sim.pick(4));
      if (kind < 8) return sim.drain(host);
      if (kind < 14) return sim.kill(sim.any_worker());
      if (kind < 16) return sim.hang(sim.any_worker());
      if (kind < 18) return sim.pick(3) == 0 ? sim.preempt(host) : sim.lose(host);
      if (sim.pick(20) == 0) return sim.interrupt();
      std::set<int>& affected =
          *std::array{&sim.broken, &sim.unreachable, &sim.isolated, &sim.split_off}.at(kind - 18);
      if (affected.erase(host) == 0) affected.insert(host);
    });
  }
  if (gentle || sim.pick(3) > 0) return;
  sim.kills_in_commit = 4;
  sim.kills_in_recovery = 4;
}

TEST_CASE("an elastic job does all its steps, whenever its launcher is killed") {
  int undisturbed = 0;
  for (uint64_t seed = 0; seed < 1'000; ++seed) {
    Simulator sim(options(4, 2, 4), seed, 20);
    for (int host = 0; host < 2; ++host) sim.offer(host, 2);
    sim.at(5, [&] { sim.disturb_launcher(2, 20); });
    sim.at(2 + seed % 100 * 0.1, [&] { sim.kill_launcher(10); });
    INFO("seed " << seed);
    REQUIRE(sim.run().status == 0);
    REQUIRE((sim.takeovers > 0 && sim.processes.size() == 4));
    undisturbed += sim.generations.size() == 1 ? 1 : 0;
  }
  CHECK(undisturbed > 900);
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
    Simulator sim(given, seed, 30);
    const int hosts = 1 + below(4);
    for (int host = 0; host < hosts; ++host) sim.offer(host, 1 + below(3));
    const bool gentle = below(4) == 0;
    add_faults(sim, hosts, gentle);
    if (!gentle && below(2) == 0) sim.disturb_launcher(hosts, 40);
    try {
      const Outcome outcome = sim.run();
      if (gentle && outcome.status == 0 && sim.rollbacks > 0) throw std::logic_error("rollback");
      const std::string text = cat(said(sim), '\n', outcome.report);
      ++seen[outcome.status == 0 ? "success" : "failure"];
      for (const char* words : {"evicted", "keeps failing", "lost the host", "state is left",
                                "cannot get", "is used up", "told to stop", "joined on",
                                "lost touch", "is cut off", "ranks were incomplete"}) {
        seen[words] += contains(text, words) ? 1 : 0;
      }
    } catch (const std::logic_error& broken) {
      FAIL("seed " << seed << " breaks the rule that " << broken.what() << ":\n" << said(sim));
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
