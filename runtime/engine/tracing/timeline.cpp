#include "runtime/engine/tracing/timeline.h"

#include <fcntl.h>

#include "common/error.h"
#include "common/strings.h"
#include "runtime/base/log.h"
#include "runtime/base/thread.h"

namespace hvd {
namespace {

using std::chrono::duration_cast;
using std::chrono::microseconds;

constexpr std::chrono::milliseconds kWriteInterval{100};
// Unnamed operations never repeat a name, so idle rows are forgotten beyond this many.
constexpr size_t kMaxRows = 100'000;
constexpr std::string_view kTail = "\n]\n";

std::string json_string(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    const bool is_control = c < ' ' || c == 0x7f;
    result += is_control ? "\\u00" + to_hex(std::string(1, c)) : std::string(1, c);
  }
  return result + '"';
}

bool write_at(int fd, std::string_view bytes, off_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(fd, bytes.data(), bytes.size(), offset);
    if (written <= 0) return false;
    bytes.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace

void Timeline::start(const std::string& path, bool mark_cycles) {
  const std::lock_guard control(control_mutex_);
  if (active() && path == path_) return;
  const int fd = ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0) {
    fail(ErrorKind::invalid_argument, "cannot write the timeline to '", path,
         "': ", errno_text(errno));
  }
  stop_writer();
  file_ = Descriptor(fd, "open the timeline");
  path_ = path;
  write_at(fd, cat('[', kTail), 0);

  const std::lock_guard lock(mutex_);
  mark_cycles_ = mark_cycles;
  rows_.clear();
  last_pid_ = 0;
  unwritten_.clear();
  const auto origin = std::chrono::system_clock::now() - (Clock::now() - created_);
  name_row(0, cat(R"("start_time_since_epoch_in_micros": )",
                  duration_cast<microseconds>(origin.time_since_epoch()).count()));
  unwritten_.erase(0, 1);  // The first event has no comma before it.
  active_ = true;
  writer_ = start_thread("hvd-timeline", [this] { write_until_stopped(); });
}

void Timeline::stop() {
  const std::lock_guard control(control_mutex_);
  stop_writer();
}

void Timeline::stop_writer() {
  {
    const std::lock_guard lock(mutex_);
    active_ = false;
    changed_.notify_all();
  }
  if (writer_.joinable()) writer_.join();
  file_.close();
}

void Timeline::write_until_stopped() {
  off_t tail_at = 1;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !active() || !unwritten_.empty(); });
    last = changed_.wait_for(lock, kWriteInterval, [&] { return !active(); });
    std::string events = std::exchange(unwritten_, {});
    lock.unlock();

    const auto size = static_cast<off_t>(events.size());
    events += kTail;
    if (!write_at(file_.get(), events, tail_at)) {
      log(LogLevel::warning, cat("the timeline '", path_, "' ends here: ", errno_text(errno)));
      active_ = false;
      if (::ftruncate(file_.get(), tail_at) == 0) write_at(file_.get(), kTail, tail_at);
      return;
    }
    tail_at += size;
  }
}

long Timeline::timestamp() const {
  return duration_cast<microseconds>(Clock::now() - created_).count();
}

void Timeline::emit(std::string_view fields) {
  if (unwritten_.empty()) changed_.notify_all();
  unwritten_ += cat(",\n{", fields, '}');
}

void Timeline::name_row(long pid, std::string_view args) {
  emit(cat(R"("name": "process_name", "ph": "M", "pid": )", pid, R"(, "args": {)", args, '}'));
  emit(cat(R"("name": "process_sort_index", "ph": "M", "pid": )", pid,
           R"(, "args": {"sort_index": )", pid, '}'));
}

Timeline::Row& Timeline::row_named(const std::string& name) {
  if (rows_.size() > kMaxRows) std::erase_if(rows_, [](auto& row) { return !row.second.open; });
  Row& row = rows_[name];
  if (row.pid == 0) {
    row.pid = ++last_pid_;
    name_row(row.pid, cat(R"("name": )", json_string(name)));
  }
  return row;
}

void Timeline::begin(const std::string& row, std::string_view label) {
  const std::lock_guard lock(mutex_);
  if (!active()) return;
  Row& found = row_named(row);
  found.open = true;
  emit(cat(R"("ph": "B", "name": ")", label, R"(", "ts": )", timestamp(), R"(, "pid": )",
           found.pid));
}

void Timeline::end(const std::string& row, std::string_view args) {
  const std::lock_guard lock(mutex_);
  const auto found = rows_.find(row);
  if (!active() || found == rows_.end() || !std::exchange(found->second.open, false)) return;
  emit(cat(R"("ph": "E", "ts": )", timestamp(), R"(, "pid": )", found->second.pid,
           args.empty() ? "" : cat(R"(, "args": {)", args, '}')));
}

void Timeline::mark_ready(const std::string& row, int rank) {
  const std::lock_guard lock(mutex_);
  if (!active()) return;
  const long pid = row_named(row).pid;
  emit(cat(R"("ph": "X", "name": ")", rank, R"(", "ts": )", timestamp(), R"(, "pid": )", pid,
           R"(, "dur": 0)"));
}

void Timeline::mark_cycle() {
  const std::lock_guard lock(mutex_);
  if (!active() || !mark_cycles_) return;
  emit(cat(R"("ph": "i", "name": "CYCLE_START", "ts": )", timestamp(), R"(, "s": "g")"));
}

}  // namespace hvd
