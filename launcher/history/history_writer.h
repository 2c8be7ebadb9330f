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
  struct Options {
    std::string id;
    int epoch = 1;
    std::string folder;        // It is given if an earlier launcher has made it.
    size_t segment_bytes = 0;  // A segment of output is closed at the first line end after this.
    LineWriter::SlowDisk policy = LineWriter::SlowDisk::drop_lines;
  };

  // The handlers run on the loop. `on_problem` runs once for the record's first failure and once
  // for the output's. After `on_superseded`, nothing more is written.
  HistoryWriter(EventLoop& loop, const Options& options,
                const std::function<void(const std::string&)>& on_problem,
                const Callback& on_superseded);

  // Replaces the record, and keeps trying if that fails. The first call makes the folder. Room on
  // the disk is kept for the record that `is_last`.
  void save(std::string record, bool is_last);
  // Replaces what this launcher leaves for the next one. The last record erases it.
  void save_state(std::string state);
  // Replaces the series along with the next record. It is only tried once.
  void stage_series(std::string series);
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
