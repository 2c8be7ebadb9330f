// Writes snapshots in the format of docs/reference/formats.md.
// python/horovod/common/_snapshots/directory.py reads it, and writes it where there is no agent.
#pragma once

#include <cstdint>
#include <string>

#include "agent/snapshots/channel.h"
#include "agent/snapshots/memory.h"

namespace hvd::snapshots {

// Returns zero if the directory has no snapshot.
uint64_t newest_on_disk(const std::string& directory);

// A snapshot's folder, under a hidden name until it is whole. It is removed unless it is published.
class PartialFolder {
 public:
  PartialFolder(std::string directory, uint64_t number);
  PartialFolder(const PartialFolder&) = delete;
  ~PartialFolder();

  // Each writer has a folder of its own, which this names.
  [[nodiscard]] const std::string& tag() const { return tag_; }
  // `files` has the results of write_part() by the parts' names. Older snapshots go afterwards.
  void publish(const std::string& id, const Json& files);

 private:
  std::string directory_;
  uint64_t number_;
  std::string tag_;
};

// Writes a part into a PartialFolder, which another host may have made. Returns its size and
// checksums.
Json write_part(const std::string& directory, const std::string& tag, const Part& part);

}  // namespace hvd::snapshots
