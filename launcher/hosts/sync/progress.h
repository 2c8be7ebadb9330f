// Shows how far --sync is: as a bar on a terminal, and as an occasional line anywhere else.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/event_loop.h"

namespace hvd {

class SyncProgress {
 public:
  // A bar is drawn only while `may_draw` holds, because workers' lines would break it.
  SyncProgress(EventLoop& loop, std::function<bool()> may_draw)
      : may_draw_(std::move(may_draw)), timer_(loop) {}
  ~SyncProgress();

  // The sizes are those of the archives.
  void add(uint64_t bytes);
  void advance(uint64_t bytes) { done_ += bytes; }
  void note_copied(const std::string& host, int files, uint64_t bytes);
  // Says what was copied, and starts from nothing again.
  void finish();
  [[nodiscard]] bool is_shown() const { return hosts_ > 0; }

 private:
  void show();

  std::function<bool()> may_draw_;
  Timer timer_;
  int hosts_ = 0;
  int ticks_ = 0;
  uint64_t done_ = 0;
  uint64_t total_ = 0;
  std::map<std::string, std::vector<std::string>> copied_;  // The hosts, by what they have got.
};

}  // namespace hvd
