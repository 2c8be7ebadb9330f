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
  // A piece of output is closed at the first line end after `piece_bytes`. `on_problem` runs on the
  // loop, at the first for the record and at the first for the output.
  HistoryWriter(EventLoop& loop, std::string id, size_t piece_bytes, LineWriter::Pace pace,
                const std::function<void(const std::string&)>& on_problem);

  // Replaces the record, and keeps trying if that fails. The first call makes the folder. Room on
  // the disk is kept for the record that `is_last`.
  void save(std::string record, bool is_last);
  // Waits for one attempt to write the latest record. Returns why it is not written, or nothing.
  std::string await_record(std::chrono::duration<double> limit);

  void append(std::string_view lines) { output_.append(0, lines); }
  LineWriter& output() { return output_; }

 private:
  class Records;
  std::shared_ptr<Records> records_;  // Shared with the threads, which may be stuck in a write.
  LineWriter output_;
};

}  // namespace hvd
