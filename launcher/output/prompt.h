// Shows a job's debugger on this process's terminal, and passes on the lines that are typed for it.
// A launcher has one, and so has each `hvdrun attach`. All of them follow one transcript.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "common/fd.h"

namespace hvd {

class Prompt {
 public:
  struct View {
    uint64_t end = 0;         // The position after the text.
    bool is_reading = false;  // A debugger waits for a line.
    std::string text;
  };
  struct Source {
    // Returns the transcript from that position on. With 0 it begins with the present turn.
    std::function<std::optional<View>(uint64_t position)> view;
    // Takes a line, which is empty for Ctrl-D, and returns the position after its echo. It refuses
    // the line if the transcript has gone beyond `position`, as when another rank has the turn.
    std::function<std::optional<uint64_t>(uint64_t position, const std::string& line)> type;
  };

  explicit Prompt(Source source);

  // Shows what is new, and passes on a line if one is both wanted and there. It waits for none, and
  // consumes no other input.
  void poll();
  // Whether a line was wanted, and the standard input can give no more.
  [[nodiscard]] bool has_input_ended() const { return has_input_ended_; }

 private:
  using Clock = std::chrono::steady_clock;

  // Returns whether a debugger waits for a line.
  bool show_news();
  void show_again_if_covered();
  std::optional<std::string> read_line();

  Source source_;
  Fd input_;
  int output_;
  bool is_terminal_;  // The input is one.
  uint64_t position_ = 0;
  std::string last_line_;  // It is unfinished.
  Clock::time_point seen_at_;
  std::string typed_;
  bool has_input_ended_ = false;
};

}  // namespace hvd
