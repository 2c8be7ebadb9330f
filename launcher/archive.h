// Writes one job's folder in the store, on a thread of its own: a home directory that is slow, full
// or hung must not hold up the job.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class Archive {
 public:
  // A piece of output is closed at the first line end after `piece_bytes`.
  Archive(EventLoop& loop, std::string id, size_t piece_bytes);

  // Replaces the record. The first call makes the folder.
  void save(std::string record);
  // With `done`, which runs on the loop once the lines are written, the caller sets the pace.
  // Without it, lines are dropped while too many wait.
  void append(std::string_view lines, Callback done = {});
  // Waits until all is written, or for `limit`. False if the time ran out.
  bool flush(std::chrono::seconds limit);

  // The first thing that went wrong, if any.
  [[nodiscard]] std::string problem() const;
  // Runs on the loop, once, when there is one.
  void on_problem(Callback callback);

 private:
  class Writer;
  std::shared_ptr<Writer> writer_;  // Shared with its thread, which may be stuck in a write.
};

}  // namespace hvd
