#include "launcher/history/record.h"

#include "tests/unit/catch.h"

namespace hvd {
namespace {

TEST_CASE("a record can be read whatever bytes its report held") {
  const JobRecord record{.report = std::string("a\0b\xff\n", 5)};
  const std::string stored = format_record(record);
  CHECK(parse_record(stored, "record").report == std::string("a\0b\uFFFD\n", 7));
}

}  // namespace
}  // namespace hvd
