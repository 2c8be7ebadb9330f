#include <poll.h>

#include <numeric>

#include "common/address_race.h"
#include "common/tcp.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/collectives/algorithms.h"
#include "runtime/transport/failure/abort_state.h"
#include "runtime/transport/tcp/acceptor.h"
#include "runtime/transport/tcp/dialer.h"
#include "runtime/transport/tcp/handshake.h"
#include "tests/unit/catch.h"

using namespace hvd;
using namespace std::chrono_literals;

namespace {

IpAddress ip(const char* text) {
  return *IpAddress::parse(text);
}

CancelCheck deadline(Duration timeout = 30s) {
  return [limit = Clock::now() + timeout] {
    if (Clock::now() > limit) throw std::runtime_error("the test's deadline");
  };
}

// Rank 1 of a job of two, listening on loopback, and the peer table of rank 0.
struct Server {
  PeerTable peer_table{0, 7, "0123456789abcdef", {{0, "a"}, {1, "b", "", true}}};
  Reactor reactor;
  Acceptor acceptor{reactor, Handshake(peer_table.secret, peer_table.generation, 1)};
  LinkId link{0, LinkPurpose::data, 0};

  Server() {
    Fd listener = open_tcp_listener(true, 0, 0);
    peer_table.by_rank[1].port = bound_port(listener.get());
    acceptor.listen(std::move(listener), false);
  }
  [[nodiscard]] Descriptor call() const { return dial(peer_table, 1, link, 30s, deadline()); }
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
  Server peer;
  const Descriptor client = peer.call();
  send_all(client, "hello", deadline());
  const Descriptor server = peer.acceptor.await(peer.link, deadline());
  std::string received;
  wait_for_socket(server, POLLIN, deadline());
  receive_some(server, received);
  CHECK(received == "hello");
}

TEST_CASE("another job or generation is not taken for the peer") {
  Server peer;
  SECTION("secret") {
    peer.peer_table.secret[0] = 'x';
  }
  SECTION("generation") {
    peer.peer_table.generation = 6;
  }
  CHECK_THROWS_WITH(peer.call(), mentions("answered by something else"));
}

TEST_CASE("a client without a proof is dropped, and disturbs nobody") {
  Server peer;
  const Descriptor stranger(start_connecting(ip("127.0.0.1"), peer.peer_table.by_rank[1].port),
                            "connect");
  wait_for_socket(stranger, POLLOUT, deadline());
  // A nonce and a proof of zeros, which would be a valid link id.
  send_all(stranger, std::string(Handshake::kNonceBytes + Handshake::kClientProofBytes, '\0'),
           deadline());
  std::string received;
  do {
    wait_for_socket(stranger, POLLIN, deadline());
  } while (receive_some(stranger, received).error == 0);
  CHECK(received.size() == Handshake::kServerHelloBytes);
  CHECK_THROWS(peer.acceptor.await(LinkId{0, LinkPurpose::notices, 0}, deadline(0s)));
  CHECK(peer.call());
}

TEST_CASE("an address gets its head start, unless it fails first") {
  AddressRace race(3, 1h);
  std::vector<size_t> started;
  const auto start = [&](size_t attempt) {
    started.push_back(attempt);
    if (attempt == 0) fail(ErrorKind::system, "no route");
  };
  race.start_due(start);
  CHECK(started == std::vector<size_t>{0, 1});
  race.end(1, "refused");
  CHECK_FALSE(race.all_ended());
  race.start_due(start);
  CHECK(join(race.report({"a", "b", "c"})) == "a: no route, b: refused, c: no answer");
  race.end(2);
  CHECK(race.all_ended());
}

TEST_CASE("the table chooses an algorithm by size and shape") {
  const auto allreduce = [](CallShape shape) { return choose_algorithm(OpKind::allreduce, shape); };
  CHECK(allreduce({.bytes = 65536, .ranks = 2, .nodes = 2}) == &allreduce_recursive_doubling);
  CHECK(allreduce({.bytes = 65537, .ranks = 4, .nodes = 2, .is_mapped = true}) ==
        &allreduce_rabenseifner);
  CHECK(allreduce({.ranks = 2, .is_mapped = true}) == &allreduce_direct);
  CHECK(allreduce({.ranks = 2}) == &allreduce_two_ranks);
  CHECK(allreduce({.ranks = 2, .stores_verbatim = false}) == &allreduce_staged);
  CHECK(allreduce({.ranks = 3}) == &allreduce_staged);
  const auto allgather = [](CallShape shape) { return choose_algorithm(OpKind::allgather, shape); };
  CHECK(allgather({.ranks = 2, .contributors = 2}) == &allgather_two_ranks);
  CHECK(allgather({.ranks = 2, .contributors = 1}) == &allgather_staged);
  CHECK(allgather({.ranks = 2, .nodes = 2, .contributors = 2}) == &allgather_staged);
}

TEST_CASE("addresses on a shared subnet come first, and our own are never tried") {
  const std::vector<InterfaceAddress> mine{
      {"docker0", ip("172.17.0.1"), 16}, {"ib0", ip("10.1.0.1"), 16}, {"eth0", ip("fd00::1"), 64}};
  const std::vector theirs{ip("172.17.0.1"), ip("192.0.2.9"), ip("fd00::2"), ip("10.1.0.2")};
  CHECK(candidate_addresses(theirs, mine) ==
        std::vector{ip("10.1.0.2"), ip("fd00::2"), ip("192.0.2.9")});
}

TEST_CASE(
    "a departure fails later sequence numbers at once, and earlier ones only after a long wait") {
  const Time now = Time{} + 1000s;
  AbortState abort_state(30s);
  CHECK(abort_state.deadline_for(1, now).give_up_at == kNever);
  CHECK(abort_state.add({5, 1, true, "left"}, now));
  CHECK_FALSE(abort_state.add({5, 2, true, "left too"}, now));
  CHECK(abort_state.deadline_for(6, now).give_up_at < now);
  CHECK(abort_state.deadline_for(5, now + 1s).give_up_at == now + 31s);

  CHECK(abort_state.add({AbortNotice::kUnknownSequence, 3, false, "vanished"}, now));
  CHECK(abort_state.deadline_for(5, now).give_up_at == now + AbortState::kUnknownSequenceGrace);
  CHECK(abort_state.add({4, 4, false, "died"}, now));
  CHECK(abort_state.deadline_for(5, now).notice->reason == "died");
}

TEST_CASE("a bootstrap that leaves out a rank or a host is refused") {
  const auto only_mine = [](const std::string& mine, const CancelCheck&) {
    return std::vector{mine};
  };
  CHECK_THROWS_WITH(allgather_bootstrap({"the test", 1, 2, only_mine}, 1min)->join([] {}),
                    mentions("reached 1 ranks instead of 2"));

  const auto alone = allgather_bootstrap({"the test", 0, 1, only_mine}, 1min);
  frames::Assignment assignment = alone->join([] {});
  assignment.host_names.clear();
  Reactor reactor;
  Acceptor acceptor(reactor, Handshake(assignment.secret, 0, 0));
  CHECK_THROWS_WITH(discover_peers(assignment, Settings(), *alone, acceptor, [] {}),
                    mentions("malformed assignment"));
}
