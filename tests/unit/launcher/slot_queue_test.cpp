#include "daemon/slot_queue.h"

#include <algorithm>
#include <random>

#include "launcher/policy/slot_demand.h"
#include "tests/unit/catch.h"

namespace hvd {
namespace {

using Ranks = std::map<int, int>;
constexpr auto kReady = AdmissionReply::Kind::ready;

ResourcePool pool_of(int slots, std::vector<std::string> gpus = {}) {
  std::vector<Cpus> cpus(slots);
  for (int slot = 0; slot < slots; ++slot) cpus[slot] = {slot};
  return {cpus, std::move(gpus)};
}

ReservationRequest request(int slots, std::optional<int64_t> ticket = std::nullopt) {
  return {.slots = slots, .ticket = ticket ? std::optional(QueueTicket{*ticket}) : std::nullopt};
}

TEST_CASE("a job that fits does not pass one that waits, unless it takes nothing from it") {
  ResourcePool pool = pool_of(4);
  pool.reserve(1, pool.availability(request(2)).reservation);
  SlotQueue queue;
  queue.join(1, "the large job", request(3, 7));
  queue.join(2, "the small job", request(1, 8));
  CHECK(queue.standings(pool).at(2).problem == "the job is behind the large job");
  CHECK(queue.availability(pool, request(1)).is_busy);
  CHECK_FALSE(queue.availability(pool, request(5)).is_busy);
  CHECK(queue.availability(pool, request(2, 0)).problem.empty());

  queue.leave(1);
  CHECK(queue.standings(pool).at(2).kind == kReady);
  CHECK(queue.availability(pool, request(1)).problem.empty());
  CHECK(queue.availability(pool, request(2)).is_busy);
}

TEST_CASE("jobs have different cores, which follow their GPUs") {
  ResourcePool pool = pool_of(4, {"a", "b", "c", "d"});
  const auto named = pool.availability({.slots = 1, .gpus = {{"c"}}}).reservation;
  CHECK(pool.cpu_share(named) == Cpus{2});
  CHECK(pool.cpu_share(pool.availability(request(4)).reservation).empty());
  pool.reserve(1, named);
  CHECK(pool.cpu_share(pool.availability(request(3)).reservation) == Cpus{0, 1, 3});
  CHECK_FALSE(pool.availability({.slots = 1, .gpus = {{"c", "z"}}}).is_busy);
}

TEST_CASE("every job runs, in whatever order its requests reach the hosts") {
  constexpr int kHosts = 4;
  constexpr int kJobs = 12;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<ResourcePool> pools(kHosts, pool_of(3));
    std::vector<SlotQueue> queues(kHosts);
    std::vector<std::pair<int, int>> unsent;
    std::map<int, std::vector<ReservationRequest>> jobs;
    for (int job = 0; job < kJobs; ++job) {
      const QueueTicket ticket{static_cast<int64_t>(1 + random() % 3), job};
      for (int host = 0; host < kHosts; ++host) {
        jobs[job].push_back({.slots = static_cast<int>(random() % 4), .ticket = ticket});
        unsent.emplace_back(job, host);
      }
    }
    std::ranges::shuffle(unsent, random);
    for (const auto& [job, host] : unsent) queues[host].join(job, "", jobs[job][host]);
    while (!jobs.empty()) {
      const auto next = std::ranges::find_if(jobs, [&](const auto& job) {
        for (int host = 0; host < kHosts; ++host) {
          if (queues[host].standings(pools[host]).at(job.first).kind != kReady) return false;
        }
        return true;
      });
      REQUIRE(next != jobs.end());
      for (int host = 0; host < kHosts; ++host) {
        REQUIRE(queues[host].availability(pools[host], next->second[host]).problem.empty());
        queues[host].leave(next->first);
      }
      jobs.erase(next);
    }
  }
}

TEST_CASE("a queued job goes where GPUs come free first") {
  JobSpec spec{.np = 4, .hosts = {{.name = "a"}, {.name = "b"}}};
  const SlotDemand demand(spec, {{4}, {4}});
  CHECK_FALSE(demand.grant({{true, false, 1}, {true, false, 2}}));
  CHECK(demand.grant({{true, false, 0}, {true, true, 4}}) == Ranks{{0, 0}, {1, 4}});
  CHECK(demand.grant({{true, false, 1}, {true, false, 3}}) == Ranks{{0, 1}, {1, 3}});

  spec.np.reset();
  const SlotDemand all(spec, {{4}, {4}});
  CHECK_FALSE(all.grant({{true, true, 4}, {true, false, 3}}));
  CHECK(all.grant({{true, true, 4}, {true, true, 4}}) == Ranks{{0, 4}, {1, 4}});
}

TEST_CASE("an elastic job waits only for the slots that it starts with") {
  const Host host{.name = "any", .slots = 2};
  const JobSpec spec{.np = 3, .hosts = {host, host, host}, .elastic = {.min_np = 1, .max_np = 4}};
  const SlotDemand demand(spec, {{}, {}, {}});
  CHECK_FALSE(demand.grant({{true, false}, {true, false}, {true, true}}));
  CHECK(demand.grant({{true, false}, {true, true}, {true, true}}) == Ranks{{1, 2}, {2, 2}});
  CHECK(demand.grant({{true, true}, {true, true}, {true, true}}) == Ranks{{0, 2}, {1, 2}});
  CHECK(demand.shortage({{true}, {true}, {false}}).empty());
  CHECK_FALSE(demand.shortage({{true}, {false}, {false}}).empty());
}

}  // namespace
}  // namespace hvd
