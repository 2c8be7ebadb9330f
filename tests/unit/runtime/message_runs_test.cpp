#include "runtime/collectives/message_runs.h"

#include <functional>

#include "common/wire.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

struct Round {
  std::vector<MessageRuns> gathered;  // By node.
  size_t bytes_from_first = 0;
};

// The hops of a ControlAllgather, for nodes that have `each` members.
Round play(size_t nodes, size_t each, const std::function<std::string(size_t)>& message_of) {
  Round round{std::vector<MessageRuns>(nodes)};
  for (size_t group_rank = 0; group_rank < nodes * each; ++group_rank) {
    round.gathered[group_rank / each].append(message_of(group_rank));
  }
  for (size_t distance = 1; distance < nodes; distance *= 2) {
    const size_t count = std::min(distance, nodes - distance) * each;
    std::vector<std::string> sent(nodes);
    for (size_t node = 0; node < nodes; ++node) round.gathered[node].encode(count, sent[node]);
    for (size_t node = 0; node < nodes; ++node) {
      round.gathered[node].append_encoded(sent[(node + distance) % nodes], count, 100);
    }
    round.bytes_from_first += sent[0].size();
  }
  return round;
}

}  // namespace

TEST_CASE("32,768 members that say the same cost a node one message for each hop") {
  const Round round = play(4096, 8, [](size_t) { return std::string(50, 'm'); });
  CHECK(round.bytes_from_first <= 12 * (50 + 4));
  CHECK(std::ranges::all_of(round.gathered, [](const MessageRuns& messages) {
    return messages.runs().size() == 1 && messages.runs()[0].count == 32768;
  }));
}

TEST_CASE("every node learns every member's message, whichever are equal") {
  constexpr size_t kNodes = 11, kEach = 3;
  for (const size_t stretch : {1, 2, 3, 7, 32}) {
    const auto message_of = [&](size_t group_rank) {
      return std::string(group_rank / stretch % 3, 'm');
    };
    const Round round = play(kNodes, kEach, message_of);
    for (size_t node = 0; node < kNodes; ++node) {
      std::vector<std::string> found, wanted(kNodes * kEach);
      for (const MessageRuns::Run& run : round.gathered[node].runs()) {
        found.insert(found.end(), run.count,
                     std::string(round.gathered[node].texts().substr(run.begin, run.length)));
      }
      for (size_t i = 0; i < wanted.size(); ++i) {
        wanted[i] = message_of((node * kEach + i) % wanted.size());
      }
      CHECK(found == wanted);
    }
  }
}

TEST_CASE("a hop with too few, too many or too long messages is refused") {
  const auto receive = [](std::initializer_list<size_t> counts, std::string_view text) {
    std::string encoded;
    for (const size_t count : counts) WireWriter(encoded).number(count).bytes(text);
    MessageRuns().append_encoded(encoded, 4, 2);
  };
  CHECK_NOTHROW(receive({1, 3}, "ab"));
  CHECK_THROWS_WITH(receive({1, 3}, "abc"), mentions("malformed"));
  CHECK_THROWS_WITH(receive({1, 2}, "ab"), mentions("malformed"));
  CHECK_THROWS_WITH(receive({2, 3}, "ab"), mentions("malformed"));
  CHECK_THROWS_WITH(receive({4, 1}, "ab"), mentions("malformed"));
  CHECK_THROWS_WITH(receive({0, 4}, "ab"), mentions("malformed"));
}
