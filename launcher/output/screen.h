// Shows the workers' lines on the launcher's own two streams.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common/event_loop.h"
#include "common/lines.h"
#include "config/job_spec.h"

namespace hvd {

// One of a worker's two streams.
struct WorkerStream {
  int worker = 0;
  int rank = 0;  // The worker's current rank. The stream stays the same when this changes.
  bool is_stderr = false;
  int local_rank = 0;
  bool on_other_node = false;  // That node's own hvdrun shows the stream.

  [[nodiscard]] size_t id() const { return 2 * static_cast<size_t>(worker) + (is_stderr ? 1 : 0); }
  bool operator==(const WorkerStream& other) const { return id() == other.id(); }

  struct Hash {
    size_t operator()(const WorkerStream& stream) const { return stream.id(); }
  };
};

// A tree would miss the cache at most of its levels, for each line of a large job.
template <typename Value>
using StreamMap = std::unordered_map<WorkerStream, Value, WorkerStream::Hash>;

// Returns a prefix such as "[3]<stdout>:".
std::string plain_prefix(WorkerStream source, bool timestamp);

// Lines are whole. But a prompt or a progress bar has no line end, so such a tail is shown after a
// short delay, and is written again from its start if another line comes in between.
class Screen {
 public:
  Screen(EventLoop& loop, const JobSpec& spec, bool rank_0_has_input);

  // Empty `bytes` end the stream. `done` is that of console::write.
  void write(WorkerStream source, std::string_view bytes, std::function<void(int error)> done);

 private:
  struct Stream {
    LineSplitter lines;
    int rank = 0;          // The rank under which it was last shown.
    bool redraws = false;  // Its last line ended with "\r".
  };
  // The tail that the cursor is after.
  struct OpenLine {
    WorkerStream source;
    size_t shown = 0;
  };

  [[nodiscard]] bool shows(WorkerStream source) const;
  [[nodiscard]] std::string prefix(WorkerStream source) const;
  [[nodiscard]] bool should_show_tail(WorkerStream source) const;
  void show_tail(WorkerStream source);
  void close_open_line();

  JobSpec::Output options_;
  std::string role_;
  bool rank_0_has_input_;
  std::array<bool, 2> is_terminal_;  // The index is WorkerStream::is_stderr.
  bool wants_colour_;
  StreamMap<Stream> streams_;
  std::optional<OpenLine> open_;
  std::optional<WorkerStream> next_tail_;
  Timer timer_;
};

}  // namespace hvd
