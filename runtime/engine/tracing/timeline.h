#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>

#include "runtime/base/clock.h"
#include "runtime/base/descriptor.h"

namespace hvd {

// A Chrome trace with one row for each operation name. Events are only formatted where they happen;
// a thread writes them, and leaves the file a complete JSON array after each write. Any thread may
// call anything, and events outside start() and stop() are dropped.
class Timeline {
 public:
  ~Timeline() { stop(); }

  // Truncates the file, unless it is the one being written.
  void start(const std::string& path, bool mark_cycles);
  // Returns once the file is closed.
  void stop();

  [[nodiscard]] bool active() const { return active_.load(std::memory_order_relaxed); }
  void begin(const std::string& row, std::string_view label);
  // Ends the row's open span, if any. `args` is the inside of a JSON object.
  void end(const std::string& row, std::string_view args = {});
  void mark_ready(const std::string& row, int rank);
  void mark_cycle();

 private:
  struct Row {
    long pid = 0;
    bool open = false;
  };

  Row& row_named(const std::string& name);
  void name_row(long pid, std::string_view args);
  void emit(std::string_view fields);
  [[nodiscard]] long timestamp() const;
  void stop_writer();
  void write_until_stopped();

  const Time created_ = Clock::now();
  std::atomic<bool> active_{false};

  std::mutex control_mutex_;  // Serialises start() and stop(), and guards these three.
  std::string path_;
  Descriptor file_;
  std::thread writer_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool mark_cycles_ = false;
  std::string unwritten_;
  std::unordered_map<std::string, Row> rows_;
  long last_pid_ = 0;
};

}  // namespace hvd
