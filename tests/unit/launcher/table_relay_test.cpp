// Real relays on loopback. The test plays the launcher.
#include "agent/table_relay.h"

#include "common/random.h"
#include "common/tcp.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

EventLoop& loop() {
  static auto* const instance = new EventLoop;
  return *instance;
}

void await(const std::function<bool()>& condition) {
  bool late = false;
  Timer deadline(loop());
  deadline.start(std::chrono::seconds(60), [&] { late = true; });
  loop().run_until([&] { return late || condition(); });
  REQUIRE(condition());
}

pb::Deliver delivery(uint64_t table, const std::string& frame, const std::string& source = "") {
  pb::Deliver made;
  made.add_recipients();
  made.set_table(table);
  made.set_frame(frame);
  made.set_source(source);
  return made;
}

struct Agent {
  explicit Agent(double failure_timeout = 3600) {
    relay.set_failure_timeout(failure_timeout);
    relay.listen(open_tcp_listener(true, 0, 0), {"127.0.0.1"});
  }

  void on_event(const pb::Event& event) {
    if (event.has_relay_ticket()) ticket = event.relay_ticket();
    if (event.has_fetched()) failures.push_back(event.fetched().failure());
  }

  // Awaits the failure of its fetch, and answers it as the launcher does.
  std::string fall_back(uint64_t table) {
    await([&] { return !failures.empty(); });
    CHECK(frames.empty());
    pb::Deliver answer = delivery(table, "from the launcher");
    answer.clear_recipients();
    relay.deliver(answer);
    CHECK(frames.at(0) == "from the launcher");
    return failures.at(0);
  }

  std::string ticket;
  std::vector<std::string> frames;
  std::vector<std::string> failures;  // Empty for each fetch that succeeded.
  TableRelay relay{loop(),
                   {[this](const pb::Deliver& given) { frames.push_back(given.frame()); },
                    [this](const pb::Event& event) { on_event(event); }}};
};

using Texts = std::vector<std::string>;

}  // namespace

TEST_CASE("tables pass down a chain of hosts, and later frames wait behind them") {
  Agent first, second, third;
  for (const uint64_t table : {1, 2}) {
    // More than any socket on the way holds.
    const std::string frame = random_bytes(3 << 20);
    third.frames.clear();
    third.relay.deliver(delivery(table, "", second.ticket));
    third.relay.deliver(delivery(0, "for one rank"));
    second.relay.deliver(delivery(table, "", first.ticket));
    first.relay.deliver(delivery(table, frame));
    CHECK(third.frames.empty());
    await([&] { return !third.frames.empty(); });
    CHECK((third.frames == Texts{frame, "for one rank"}));
    CHECK((second.frames.back() == frame));
  }
  CHECK(third.failures == Texts{"", ""});
}

TEST_CASE("a host asks the launcher for a table that its source does not give") {
  std::optional<Agent> source(std::in_place);
  SECTION("because it has gone") {
    Agent client;
    client.relay.deliver(delivery(1, "", source->ticket));
    source.reset();
    CHECK(!client.fall_back(1).empty());
  }
  SECTION("because it never gets the table") {
    Agent client(0.6);
    client.relay.deliver(delivery(1, "", source->ticket));
    CHECK(client.fall_back(1) == "no answer in time");
  }
  SECTION("because it has a later table") {
    Agent client;
    source->relay.deliver(delivery(2, "later"));
    client.relay.deliver(delivery(1, "", source->ticket));
    CHECK(client.fall_back(1) == "the connection closed");
  }
  SECTION("because it cannot even connect") {
    Agent client;
    client.relay.deliver(delivery(1, "", "nonsense"));
    CHECK_THAT(client.fall_back(1), mentions("no ticket"));
  }
  SECTION("because the address leads to another host") {
    Agent client;
    source->relay.deliver(delivery(1, "private"));
    const std::string secret = Ticket::parse(source->ticket).secret;
    const std::string other = Ticket::parse(client.ticket).secret;
    client.relay.deliver(delivery(1, "", other + source->ticket.substr(secret.size())));
    CHECK_THAT(client.fall_back(1), mentions("port "));
  }
}

TEST_CASE("a table that came from the launcher after all is passed on too") {
  Agent silent, middle(0.6), last;
  middle.relay.deliver(delivery(1, "", silent.ticket));
  last.relay.deliver(delivery(1, "", middle.ticket));
  middle.fall_back(1);
  await([&] { return !last.frames.empty(); });
  CHECK(last.frames == Texts{"from the launcher"});
}
