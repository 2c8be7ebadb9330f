// Writes one job's folder in the store: its record on one thread, and its output on another. A home
// directory that is slow, full or hung must not hold up the job, nor output hold up the record.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "common/event_loop.h"
#include "launcher/output/line_writer.h"

namespace hvd {

class HistoryWriter {
 public:
  // A segment of output is closed at the first line end after `segment_bytes`. `on_problem` runs on
  // the loop, once for the record's first failure and once for the output's.
  HistoryWriter(EventLoop& loop, std::string id, size_t segment_bytes, LineWriter::SlowDisk policy,
                const std::function<void(const std::string&)>& on_problem);

  // Replaces the record, and keeps trying if that fails. The first call makes the folder. Room on
  // the disk is kept for the record that `is_last`.
  void save(std::string record, bool is_last);
  // Waits for one attempt to write the latest record. Returns why it is not written, or "".
  std::string await_record(std::chrono::duration<double> timeout);

  void append(std::string_view lines) { output_.append(0, lines); }
  LineWriter& output() { return output_; }

 private:
  class RecordThread;
  std::shared_ptr<RecordThread> record_thread_;  // The threads share this, and may be stuck.
  LineWriter output_;
};

}  // namespace hvd
