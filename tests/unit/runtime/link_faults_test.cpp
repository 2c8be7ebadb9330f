#include <sys/socket.h>
#include <sys/syscall.h>

#include <filesystem>
#include <thread>

#include "tests/unit/runtime/placements.h"

using namespace hvd;
using namespace hvd::testing;

namespace {

// Resets one of this process's TCP connections, or puts junk into it. Returns whether the
// descriptor was one. The calls are raw, because ThreadSanitizer would take a use of another
// thread's descriptor for a race.
bool disturb(long descriptor, bool resets) {
  const long socket = ::syscall(SYS_dup, descriptor);
  if (socket < 0) return false;
  sockaddr_storage peer{};
  socklen_t length = sizeof peer;
  const bool is_tcp =
      ::syscall(SYS_getpeername, socket, &peer, &length) == 0 && peer.ss_family == AF_INET;
  if (is_tcp && resets) {
    const sockaddr nowhere{.sa_family = AF_UNSPEC};
    ::syscall(SYS_connect, socket, &nowhere, sizeof nowhere);
  } else if (is_tcp) {
    const std::string junk(64, 'x');
    ::syscall(SYS_sendto, socket, junk.data(), junk.size(), MSG_NOSIGNAL, nullptr, 0);
  }
  ::syscall(SYS_close, socket);
  return is_tcp;
}

// The process may have inherited sockets, which are not the test's to touch.
std::vector<long> open_sockets() {
  std::vector<long> all;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (entry.is_socket()) all.push_back(std::stol(entry.path().filename()));
  }
  return all;
}

}  // namespace

TEST_CASE("results keep their bits while connections are reset and corrupted") {
  constexpr int kFaults = 60;
  const std::vector<long> inherited = open_sockets();
  for (const Placement& placement : {Placement{0, 1}, {0, 0, 1, 1}, {0, 1, 2, 3, 4}}) {
    for (const Settings& settings : {Settings(), tiny_settings()}) {
      const size_t count = settings.mailbox_bytes == 0 ? 5000 : 200'000;
      const std::vector<float> sum = sum_in_order(placement, count);
      check_job(placement, settings, [&](const Rank& me) {
        const std::vector<float> input = noise(me.rank, count);
        // This makes the links, whose first handshakes are tried only a few times.
        std::vector<float> first = input;
        me.submit(OpKind::allreduce, {in_place(first)}, options(nullptr)).finish();
        me.barrier();
        // Only a leader is sure to have a connection.
        const bool leads = me.rank == 0 || placement[me.rank] != placement[me.rank - 1];
        const int wanted = leads ? kFaults / me.size : 0;
        std::atomic<int> faults = 0;
        const std::jthread disturber([&](const std::stop_token& stop) {
          std::minstd_rand random(1 + me.rank);
          while (faults < wanted && !stop.stop_requested()) {
            const auto descriptor = static_cast<long>(random() % 400);
            if (std::ranges::count(inherited, descriptor) > 0) continue;
            if (!disturb(descriptor, random() % 2 == 0)) continue;
            std::this_thread::sleep_for(std::chrono::milliseconds(5 * me.size));
            ++faults;
          }
        });
        for (std::vector<int32_t> finished{0}; finished[0] < me.size;) {
          finished[0] = faults == wanted ? 1 : 0;
          std::vector<float> values = input;
          me.submit(OpKind::allreduce, {in_place(values)}, options(nullptr)).finish();
          expect(values == sum, "the ordered sum");
          me.submit(OpKind::allreduce, {in_place(finished)}, options(nullptr)).finish();
        }
        expect(me.blames == 0, "no blame");
      });
    }
  }
}
