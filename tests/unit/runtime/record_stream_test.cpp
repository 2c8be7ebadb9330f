#include "runtime/transport/tcp/record_stream.h"

#include "common/text.h"
#include "tests/unit/catch.h"

using namespace hvd;

namespace {

constexpr RecordLimits kLimits{.payload_bytes = 20, .window_bytes = 100, .records_per_key = 2};
const std::string kText = "The quick brown fox jumps over the lazy dog, and back again";

struct Streams {
  Streams() { connect(); }

  void connect() {
    const std::string there = cat("there ", ++connections), back = cat("back ", connections);
    const StreamPosition of_sender = sender.position();
    REQUIRE(sender.resume({there, back, encrypt}, receiver.position()));
    REQUIRE(receiver.resume({back, there, encrypt}, of_sender));
  }

  void write(std::string text) {
    const iovec all{text.data(), text.size()};
    for (IoCursor from({&all, 1}); from.left(1) > 0;) sender.write(from);
  }

  static std::string take_wire(RecordStream& stream) {
    std::string wire;
    for (auto bytes = stream.unsent(); !bytes.empty(); bytes = stream.unsent()) {
      wire.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      stream.mark_sent(bytes.size());
    }
    return wire;
  }

  // Returns false at a corrupt record.
  bool feed(RecordStream& stream, std::string_view wire) {
    std::string buffer(1000, '\0');
    const iovec all{buffer.data(), buffer.size()};
    IoCursor to({&all, 1});
    bool is_sound = true;
    while (is_sound && (!wire.empty() || stream.next() != RecordStream::Next::incomplete)) {
      if (stream.next() != RecordStream::Next::incomplete) {
        is_sound = stream.open(to);
        continue;
      }
      const std::span<std::byte> room = stream.room();
      const size_t bytes = wire.copy(reinterpret_cast<char*>(room.data()), room.size());
      stream.mark_arrived(bytes);
      wire.remove_prefix(bytes);
    }
    REQUIRE(buffer.find_first_not_of('\0', to.taken()) == std::string::npos);
    delivered += buffer.substr(0, to.taken());
    return is_sound;
  }

  static inline bool encrypt = true;
  int connections = 0;
  RecordPool pool{RecordStream::buffer_bytes(kLimits)};
  RecordStream sender{kLimits, pool}, receiver{kLimits, pool};
  std::string delivered;
};

constexpr size_t kRecordBytes = kLimits.payload_bytes + RecordStream::kOverheadBytes;

void check_repair(const std::function<void(std::string&)>& damage) {
  Streams streams;
  streams.write(kText);
  std::string wire = Streams::take_wire(streams.sender);
  damage(wire);
  streams.feed(streams.receiver, wire);
  REQUIRE(streams.delivered.size() < kText.size());
  REQUIRE(kText.starts_with(streams.delivered));
  streams.connect();
  REQUIRE(streams.feed(streams.receiver, Streams::take_wire(streams.sender)));
  REQUIRE(streams.delivered == kText);
}

}  // namespace

TEST_CASE("no changed, dropped or repeated byte is delivered, and the next connection repairs it") {
  Streams::encrypt = GENERATE(false, true);
  const size_t wire_bytes = kText.size() + 3 * RecordStream::kOverheadBytes;
  for (size_t i = 0; i < wire_bytes; ++i) {
    check_repair([i](std::string& wire) { wire[i] = static_cast<char>(wire[i] ^ (1 << i % 8)); });
    check_repair([i](std::string& wire) { wire.erase(i, 1); });
    // The tag's last bytes may equal their neighbours, and then one more only follows the record.
    if (i + 8 < wire_bytes) check_repair([i](std::string& wire) { wire.insert(i, 1, wire[i]); });
  }
  check_repair([](std::string& wire) { wire.erase(0, kRecordBytes); });
  check_repair([](std::string& wire) { wire.insert(0, wire.substr(0, kRecordBytes)); });
  // The third record is the first under the next key.
  check_repair(
      [](std::string& wire) { wire.insert(2 * kRecordBytes, wire.substr(0, kRecordBytes)); });
}

TEST_CASE("a payload is readable on the wire only without encryption") {
  Streams::encrypt = GENERATE(false, true);
  Streams streams;
  streams.write(kText);
  const std::string wire = Streams::take_wire(streams.sender);
  CHECK((wire.find("quick brown") == std::string::npos) == Streams::encrypt);
}

TEST_CASE_METHOD(Streams, "a record is refused by its sender, and on a later connection") {
  write(kText);
  const std::string wire = take_wire(sender);
  CHECK_FALSE(feed(sender, wire));
  connect();
  CHECK_FALSE(feed(receiver, wire));
  CHECK(delivered.empty());
}

TEST_CASE_METHOD(Streams, "a sender keeps one window, which an acknowledgement opens again") {
  write(std::string(kLimits.window_bytes, 'x'));
  CHECK_FALSE(sender.has_window());
  REQUIRE(feed(receiver, take_wire(sender)));
  SECTION("on the same connection") {}
  SECTION("after the acknowledgement was lost") {
    take_wire(receiver);
    connect();
  }
  REQUIRE(feed(sender, take_wire(receiver)));
  CHECK(sender.has_window());
  CHECK(sender.is_acknowledged());
}

TEST_CASE_METHOD(Streams, "a position that the other end cannot have is refused") {
  write(kText);
  CHECK_FALSE(sender.resume({"a", "b"}, {.received = 7}));
  CHECK_FALSE(sender.resume({"a", "b"}, {.received = 1000}));
  CHECK_FALSE(sender.resume({"a", "b"}, {.received = 20, .consumed = 40}));
}
