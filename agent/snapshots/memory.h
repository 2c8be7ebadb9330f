// The parts of snapshots that one agent holds. Any thread may use them.
//
// A *series* is the snapshots of one directory, numbered upwards. A *part* is one file of a
// snapshot, which one worker has written. The *last* part is written when all others are, and knows
// how many there are. So a snapshot is *whole* exactly if that many parts can be found.
//
// The agent never maps a part, because its forks would keep the memory.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace hvd::snapshots {

// A memfd. It serves a later part of the same name once nothing refers to it, because the page
// faults of a new one would cost a worker more than its copy.
struct Buffer {
  Fd file;
  uint64_t capacity = 0;
  int idle_saves = 0;  // How many saves of its name in a row have not needed it.
};

struct Part {
  uint64_t number = 0;
  std::string id;  // Random, since a lost host may have had another snapshot of the same number.
  std::string name;
  uint64_t size = 0;
  uint64_t total = 0;       // In the last part, how many the snapshot has. Otherwise zero.
  bool is_replica = false;  // Its worker is on another host.
  std::shared_ptr<Buffer> buffer;
};

class Memory {
 public:
  // Gives the part a buffer. First it drops the series' older snapshots, but for those in `keep`.
  void allocate(const std::string& directory, Part& part, const std::set<uint64_t>& keep);
  // The part must not change from now on.
  void add(const std::string& directory, Part part);
  // Drops the snapshots below `number`, but for those in `keep`.
  void retain(const std::string& directory, uint64_t number, const std::set<uint64_t>& keep);
  void forget(const std::string& directory);

  // Only the parts numbered from `first_held` to `last_held` come with their buffers, since a save
  // takes more memory rather than a buffer that anything refers to.
  [[nodiscard]] std::vector<Part> parts(const std::string& directory, uint64_t first_held = 1,
                                        uint64_t last_held = 0) const;
  [[nodiscard]] std::optional<Part> find(const std::string& directory, const std::string& id,
                                         const std::string& name) const;
  [[nodiscard]] std::vector<std::string> directories() const;
  // The size of all buffers, spare ones included.
  [[nodiscard]] uint64_t capacity() const;

 private:
  std::shared_ptr<Buffer> take_buffer(const std::string& name, uint64_t size);
  void free_spare_buffers();

  mutable std::mutex mutex_;
  std::map<std::string, std::vector<Part>> series_;
  std::map<std::string, std::vector<std::shared_ptr<Buffer>>> buffers_;  // By the parts' name.
};

// Passes a range of a file to `take`, in blocks of that size and a last one that may be shorter.
void read_blocks(int file, uint64_t offset, uint64_t size, size_t block_bytes,
                 const std::function<void(std::string_view)>& take);

// Returns a memfd of that size, whose pages cost nothing until they are written.
Fd sparse_memory_file(uint64_t size);

}  // namespace hvd::snapshots
