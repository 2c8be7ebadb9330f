#include "common/address.h"
#include "common/wire.h"
#include "proto/frames.h"
#include "tests/unit/catch.h"

using namespace hvd;

TEST_CASE("the wire encoding round-trips, and rejects every truncation") {
  std::string bytes;
  WireWriter(bytes).number(UINT64_MAX).real(-0.25).bytes("abc");
  const auto read_all = [](std::string_view input) {
    WireReader in(input);
    return in.number() == UINT64_MAX && in.real() == -0.25 && in.bytes() == "abc" && in.done();
  };
  CHECK(read_all(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_WITH(read_all(bytes.substr(0, size)), mentions("malformed"));
  }
}

TEST_CASE("frames survive arriving a byte at a time") {
  frames::Assignment sent;
  sent.generation = 7;
  sent.rank = 2;
  sent.host_names = {"a", "b"};
  sent.host_of_rank = {0, 0, 1};
  frames::Decoder decoder;
  std::vector<frames::Frame> received;
  for (const char byte : frames::encode(sent) + frames::encode(frames::Abort{"why"})) {
    decoder.feed({&byte, 1});
    if (auto frame = decoder.next()) received.push_back(*frame);
  }
  REQUIRE(received.size() == 2);
  const auto& got = std::get<frames::Assignment>(received[0]);
  CHECK(got.generation == 7);
  CHECK(got.rank == 2);
  CHECK(got.host_names == sent.host_names);
  CHECK(got.host_of_rank == sent.host_of_rank);
  CHECK(std::get<frames::Abort>(received[1]).reason == "why");
}

TEST_CASE("an oversized frame is refused before it is buffered") {
  frames::Decoder decoder;
  decoder.feed("\xff\xff\xff\xff");
  CHECK_THROWS_WITH(decoder.next(), mentions("4294967295 bytes"));
}

TEST_CASE("subnets match by prefix, within one family") {
  const auto ip = [](const char* text) { return *IpAddress::parse(text); };
  CHECK(ip("10.1.200.3").in_subnet(ip("10.1.128.0"), 17));
  CHECK_FALSE(ip("10.1.127.3").in_subnet(ip("10.1.128.0"), 17));
  CHECK(ip("fd00::2").in_subnet(ip("fd00::"), 64));
  CHECK_FALSE(ip("fd00::2").in_subnet(ip("0.0.0.0"), 0));
  CHECK(ip("127.0.1.1").is_loopback());
  CHECK(ip("fd00:0::2").text() == "fd00::2");
  CHECK_FALSE(IpAddress::parse("host1"));
}
