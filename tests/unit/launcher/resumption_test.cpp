// One agent's real channel and its launchers' real links, through seeded histories of broken
// connections and takeovers.
#include <sys/socket.h>

#include <array>
#include <list>
#include <random>

#include "agent/launcher_channel.h"
#include "common/error.h"
#include "common/io.h"
#include "common/lines.h"
#include "common/local_socket.h"
#include "common/random.h"
#include "launcher/hosts/agent_starter.h"
#include "launcher/hosts/waiting.h"
#include "launcher/job/launcher_state.h"
#include "tests/unit/catch.h"
#include "tests/unit/launcher/link_loop.h"

namespace hvd {
namespace {

using Kind = resume::Request::Kind;

constexpr std::chrono::seconds kDeadline{60};

struct Launcher {
  Launcher(int number, Fd socket, std::vector<std::string>& lines)
      : epoch(number),
        wire(::dup(socket.get())),
        link(link_loop(), std::move(socket), 600,
             {.on_event = [this](const pb::Event& event) { events.push_back(event.input_taken()); },
              .on_output =
                  [this, &lines](const pb::Output& output) {
                    for (const std::string& line : split(splitter.feed(output.data(), ""), '\n')) {
                      if (!line.empty() && !is_fenced) lines.push_back(line);
                    }
                    if (!is_fenced) link.confirm_output(output.number());
                    link.read_output();
                  },
              .on_sent = [] {},
              .on_interrupted = [](Interruption) {},
              .on_restored = [] {}}) {
    link.read_output();
  }

  int epoch;
  Fd wire;
  AgentLink link;
  LineSplitter splitter;
  std::vector<uint64_t> events;
  int commands = 0;
  bool is_fenced = false;  // As by the job's folder.
};

class History {
 public:
  History() {
    auto [ours, theirs] = make_socket_pair();
    const auto on_command = [this](const pb::Command& command) {
      has_started_ = has_started_ || command.has_start();
      if (command.has_input()) obeyed.push_back(command.input());
    };
    const auto on_taken_over = [this] {
      obeyed.emplace_back("takeover");
      pb::Event agent_state;
      agent_state.set_input_taken(events_sent);
      return agent_state;
    };
    channel.emplace(link_loop(), std::move(theirs),
                    LauncherChannel::Handlers{on_command, [] {}, [] {}, on_taken_over,
                                              [this] { is_lost = true; }});
    AgentLink& link = launchers.emplace_back(1, std::move(ours), lines).link;
    pb::Command command;
    pb::Prepare& prepare = *command.mutable_prepare();
    prepare.mutable_session()->set_name(session.name);
    prepare.mutable_session()->set_token(session.token);
    prepare.set_epoch(1);
    prepare.set_failure_timeout(600);
    prepare.mutable_terms()->set_orphan_timeout(600);
    link.send(command);
    link.make_resumable();
    command.mutable_start();
    link.send(command);
    REQUIRE(run_at_most(link_loop(), kDeadline, [this] { return has_started_; }));
  }

  // Returns the agent's answer, or "" if it hangs up instead.
  std::string ask(Launcher& launcher, const resume::Request& request) {
    Fd socket = connect_locally(resume::socket_name(session.name));
    write_all(socket.get(), resume::format_request(request));
    std::optional<Greeting> answer;
    const GreetingReader reader(
        link_loop(), std::move(socket), [&](Greeting greeting) { answer = std::move(greeting); },
        [&] { answer.emplace(); });
    REQUIRE(run_at_most(link_loop(), kDeadline, [&] { return answer.has_value(); }));
    if (answer.value().host == resume::kResumed) {
      launcher.wire.reset(::dup(answer.value().socket.get()));
      launcher.link.connect(std::move(answer.value().socket));
    }
    return answer.value().host;
  }

  std::string reconnect(Launcher& launcher) {
    return ask(launcher, {session.token, launcher.epoch});
  }

  void take_over() {
    launchers.back().is_fenced = true;
    REQUIRE(reconnect(launchers.emplace_back(launchers.back().epoch + 1, Fd(), lines)) ==
            resume::kResumed);
  }

  static void command(Launcher& launcher) {
    pb::Command command;
    command.set_input(cat(launcher.epoch, ':', ++launcher.commands));
    launcher.link.send(command);
  }

  void report() {
    pb::Event event;
    event.set_input_taken(++events_sent);
    channel->send(event);
  }

  // Each piece ends one line and begins the next.
  void print() {
    pb::Output output;
    output.set_data(cat(pieces_sent++, "\nline "));
    channel->send(output);
  }

  resume::Session session{random_hex(12), random_hex(16)};
  std::vector<std::string> obeyed;
  std::vector<std::string> lines;
  std::optional<LauncherChannel> channel;
  std::list<Launcher> launchers;
  uint64_t events_sent = 0;
  int pieces_sent = 0;
  bool is_lost = false;

 private:
  bool has_started_ = false;
};

void play(History& history, std::mt19937_64& random, bool with_takeovers) {
  for (int step = 0; step < 120; ++step) {
    Launcher& any = *std::next(history.launchers.begin(),
                               static_cast<int>(random() % history.launchers.size()));
    const uint64_t kind = random() % 40;
    if (kind < 10) {
      History::command(any);
    } else if (kind < 18) {
      history.report();
    } else if (kind < 28) {
      history.print();
    } else if (kind < 34) {
      run_at_most(link_loop(), std::chrono::microseconds(random() % 300), [] { return false; });
    } else if (kind < 36) {
      ::shutdown(any.wire.get(), SHUT_RDWR);
    } else if (kind < 39) {
      REQUIRE(history.reconnect(any) == (any.is_fenced ? resume::kSuperseded : resume::kResumed));
    } else if (with_takeovers) {
      history.take_over();
    }
  }
}

TEST_CASE("nothing is lost, repeated or reordered, and one launcher at most is obeyed") {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    History history;
    play(history, random, seed % 2 == 1);
    Launcher& last = history.launchers.back();
    REQUIRE(history.reconnect(last) == resume::kResumed);
    History::command(last);
    history.report();
    history.print();
    history.print();
    REQUIRE(run_at_most(link_loop(), kDeadline, [&] {
      return std::ranges::count(history.obeyed, cat(last.epoch, ':', last.commands)) > 0 &&
             std::ranges::count(last.events, history.events_sent) > 0 &&
             std::ranges::count(history.lines, cat("line ", history.pieces_sent - 1)) > 0;
    }));

    int epoch = 1;
    int number = 0;
    for (const std::string& command : history.obeyed) {
      if (command == "takeover") {
        ++epoch;
        number = 0;
      } else {
        REQUIRE(command == cat(epoch, ':', ++number));
      }
    }
    for (const Launcher& launcher : history.launchers) {
      for (size_t at = 0; at < launcher.events.size(); ++at) {
        REQUIRE(launcher.events[at] == (launcher.epoch == 1 ? 1 : launcher.events[0]) + at);
      }
    }
    // Only a takeover may go back, to a line that was stored but not confirmed.
    int next = 0;
    size_t repeats = 0;
    for (const std::string& line : history.lines) {
      const auto found =
          line == "0" ? 0 : parse_integer(line.substr(line.starts_with("line ") ? 5 : 0));
      REQUIRE((found && *found <= next && (*found == 0 || line.starts_with("line "))));
      repeats += *found < next ? 1 : 0;
      next = static_cast<int>(*found) + 1;
    }
    CHECK(repeats < history.launchers.size());
    CHECK_FALSE(history.is_lost);
  }
}

TEST_CASE("only the latest launcher can dismiss an agent, and only with its token") {
  History history;
  history.take_over();
  Launcher& launcher = history.launchers.back();
  CHECK(history.ask(launcher, {random_hex(16), 9, Kind::resume}).empty());
  CHECK(history.ask(launcher, {"short", 9, Kind::dismiss}).empty());
  CHECK(history.ask(launcher, {history.session.token, 1, Kind::dismiss}) == resume::kSuperseded);
  CHECK_FALSE(history.is_lost);
  CHECK(history.ask(launcher, {history.session.token, 2, Kind::dismiss}) == resume::kEnding);
  CHECK(history.is_lost);
  CHECK(history.reconnect(launcher) == resume::kGone);
}

TEST_CASE("a gap in waiting output spares the ends of streams, and leaves whole lines") {
  OutputBuffer buffer;
  const auto push = [&](int worker, const std::string& text) {
    pb::Output output;
    output.set_worker(worker);
    output.set_data(text);
    buffer.push(output);
  };
  push(0, "sent\nhalf");
  CHECK(buffer.pop().value().data() == "sent\nhalf");
  push(0, " of it\nanother h");
  push(1, "dropped\n");
  push(1, "");
  push(0, "alf\nkept\n");
  buffer.trim(200);
  std::array<std::string, 2> texts;
  while (const auto piece = buffer.pop()) {
    texts.at(piece->worker()) += piece->data().empty() ? "end" : piece->data();
  }
  const std::string why = " bytes were dropped while the launcher was away\n";
  CHECK(texts[0] == cat('\n', kGapMark, "about 16", why, "kept\n"));
  CHECK(texts[1] == cat(kGapMark, "about 8", why, "end"));
}

TEST_CASE("a launcher's state keeps its job, but not the values of the job's variables") {
  LauncherState state{
      .spec = {.command = {"a\xff", ""}, .np = 3, .env = {{"TOKEN", "a secret"}}},
      .agents = {{.host = {"a", 2}, .connect = {.via = Via::ssh}, .ranks = {0, 2}}}};
  state.spec.elastic.cooldown = {1, 2.5};
  const std::string bytes = format_launcher_state(state);
  const LauncherState read = parse_launcher_state(bytes);
  CHECK(read.spec.command == state.spec.command);
  CHECK(read.spec.env == Environment{{"TOKEN", ""}});
  CHECK(read.spec.elastic.cooldown.value().longest == 2.5);
  CHECK(read.agents.at(0).host == state.agents[0].host);
  CHECK(read.agents.at(0).ranks == std::vector{0, 2});
  CHECK_THROWS_AS(parse_launcher_state(bytes.substr(0, bytes.size() - 1)), Error);
}

}  // namespace
}  // namespace hvd
