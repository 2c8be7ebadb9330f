#include <sys/stat.h>

#include "agent/snapshots/memory.h"
#include "tests/unit/catch.h"

using namespace hvd;
using namespace hvd::snapshots;

namespace {

constexpr uint64_t kBufferBytes = 1 << 20;

// Saves as a coordinator does, which keeps the last snapshot and those in `also_kept`.
struct Saver {
  // Returns the inode of the save's buffer.
  ino_t save(std::set<uint64_t> also_kept = {}) {
    also_kept.insert(number);
    Part part{.number = ++number, .id = std::to_string(number), .name = "state", .size = 1000};
    memory.allocate("directory", part, also_kept);
    struct stat status{};
    REQUIRE(::fstat(part.buffer->file.get(), &status) == 0);
    memory.add("directory", std::move(part));
    return status.st_ino;
  }

  Memory memory;
  uint64_t number = 0;
};

}  // namespace

TEST_CASE("the buffers that a held-up replication has taken are freed again") {
  Saver saver;
  for (int i = 0; i < 10; ++i) saver.save({1, 2});
  REQUIRE(saver.memory.capacity() == 4 * kBufferBytes);
  // This stands for a worker's mapping, which must not keep the pages.
  std::vector<Fd> lent;
  for (const Part& part : saver.memory.parts("directory", 1, saver.number))
    lent.emplace_back(::dup(part.buffer->file.get()));

  for (int i = 0; i < 1010; ++i) saver.save();
  CHECK(saver.memory.capacity() == 2 * kBufferBytes);
  uint64_t bytes = 0;
  for (const Fd& file : lent) bytes += ::lseek(file.get(), 0, SEEK_END);
  CHECK(bytes == 2 * kBufferBytes);
}

TEST_CASE("a buffer that is needed now and then is kept") {
  Saver saver;
  std::set<ino_t> buffers;
  for (uint64_t i = 0; i < 3000; ++i)
    buffers.insert(i % 600 < 5 ? saver.save({i - i % 600}) : saver.save());
  CHECK(buffers.size() == 3);
}
