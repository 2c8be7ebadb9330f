#include <poll.h>

#include <numeric>

#include "runtime/bootstrap/allgather.h"
#include "runtime/bootstrap/peer_discovery.h"
#include "runtime/transport/failure/abort_state.h"
#include "runtime/transport/tcp/acceptor.h"
#include "runtime/transport/tcp/dialer.h"
#include "runtime/transport/tcp/siphash.h"
#include "tests/unit/catch.h"

using namespace hvd;
using namespace std::chrono_literals;

namespace {

IpAddress ip(const char* text) {
  return *IpAddress::parse(text);
}

Checkpoint deadline(Duration patience = 30s) {
  return [limit = Clock::now() + patience] {
    if (Clock::now() > limit) throw std::runtime_error("the test's deadline");
  };
}

// Rank 1 of a job of two, listening on loopback, and the directory of rank 0.
struct Callee {
  Directory directory{0, 7, "0123456789abcdef", {{0, "a"}, {1, "b", "", true}}};
  Reactor reactor;
  Switchboard switchboard{reactor, Handshake(directory.secret, directory.generation, 1)};
  LinkId link{0, LinkId::Purpose::data, 0};

  Callee() {
    Descriptor listener = listen_tcp(true, 0, 0);
    directory.contacts[1].port = local_port(listener);
    switchboard.listen(std::move(listener), false);
  }
  [[nodiscard]] Descriptor call() const { return dial(directory, 1, link, 30s, deadline()); }
};

}  // namespace

TEST_CASE("SipHash gives its authors' test vectors") {
  std::string key(16, '\0');
  std::iota(key.begin(), key.end(), '\0');
  CHECK(siphash128(key, "") == "\xa3\x81\x7f\x04\xba\x25\xa8\xe6\x6d\xf6\x72\x14\xc7\x55\x02\x93");
  CHECK(siphash128(key, key.substr(0, 1)) ==
        "\xda\x87\xc1\xd8\x6b\x99\xaf\x44\x34\x76\x59\x11\x9b\x22\xfc\x45");
}

TEST_CASE("a rank with the secret gets its link, and nothing sent after the handshake is lost") {
  Callee callee;
  const Descriptor caller = callee.call();
  send_all(caller, "hello", deadline());
  const Descriptor answerer = callee.switchboard.await(callee.link, deadline());
  std::string received;
  wait_for_socket(answerer, POLLIN, deadline());
  receive_some(answerer, received);
  CHECK(received == "hello");
}

TEST_CASE("another job or generation is not taken for the peer") {
  Callee callee;
  SECTION("secret") {
    callee.directory.secret[0] = 'x';
  }
  SECTION("generation") {
    callee.directory.generation = 6;
  }
  CHECK_THROWS_WITH(callee.call(), mentions("answered by something else"));
}

TEST_CASE("a caller without a proof is hung up on, and disturbs nobody") {
  Callee callee;
  const Descriptor stranger = start_connecting(ip("127.0.0.1"), callee.directory.contacts[1].port);
  wait_for_socket(stranger, POLLOUT, deadline());
  // A nonce and a claim of zeros, which would be a valid link id.
  send_all(stranger, std::string(Handshake::kNonceBytes + Handshake::kClaimBytes, '\0'),
           deadline());
  std::string received;
  do {
    wait_for_socket(stranger, POLLIN, deadline());
  } while (receive_some(stranger, received).error == 0);
  CHECK(received.size() == Handshake::kAnswerBytes);
  CHECK_THROWS(callee.switchboard.await(LinkId{0, LinkId::Purpose::notices, 0}, deadline(0s)));
  CHECK(callee.call());
}

TEST_CASE("addresses on a shared subnet come first, and our own are never tried") {
  const std::vector<InterfaceAddress> mine{
      {"docker0", ip("172.17.0.1"), 16}, {"ib0", ip("10.1.0.1"), 16}, {"eth0", ip("fd00::1"), 64}};
  const std::vector theirs{ip("172.17.0.1"), ip("192.0.2.9"), ip("fd00::2"), ip("10.1.0.2")};
  CHECK(candidate_addresses(theirs, mine) ==
        std::vector{ip("10.1.0.2"), ip("fd00::2"), ip("192.0.2.9")});
}

TEST_CASE("a departure dooms later steps at once, and earlier ones only after a long wait") {
  const Time now = Time{} + 1000s;
  Fate fate(30s);
  CHECK(fate.judge(1, now).give_up_at == kNever);
  CHECK(fate.hear({5, 1, true, "left"}, now));
  CHECK_FALSE(fate.hear({5, 2, true, "left too"}, now));
  CHECK(fate.judge(6, now).give_up_at < now);
  CHECK(fate.judge(5, now + 1s).give_up_at == now + 31s);

  CHECK(fate.hear({Ending::kUnknownStep, 3, false, "vanished"}, now));
  CHECK(fate.judge(5, now).give_up_at == now + Fate::kUnknownStepGrace);
  CHECK(fate.hear({4, 4, false, "died"}, now));
  CHECK(fate.judge(5, now).ending->reason == "died");
}

TEST_CASE("a rendezvous that leaves out a rank or a host is refused") {
  const auto only_mine = [](const std::string& mine, const Checkpoint&) {
    return std::vector{mine};
  };
  CHECK_THROWS_WITH(courier_rendezvous({"the test", 1, 2, only_mine}, 1min)->join([] {}),
                    mentions("reached 1 ranks instead of 2"));

  const auto alone = courier_rendezvous({"the test", 0, 1, only_mine}, 1min);
  frames::Assignment assignment = alone->join([] {});
  assignment.host_names.clear();
  Reactor reactor;
  Switchboard switchboard(reactor, Handshake(assignment.secret, 0, 0));
  CHECK_THROWS_WITH(form_directory(assignment, Settings(), *alone, switchboard, [] {}),
                    mentions("malformed assignment"));
}
