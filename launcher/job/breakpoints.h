// The processes of one attempt that have stopped in a debugger. They take turns at one prompt, in
// the order in which they came, and a process keeps its turn while it steps.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>

#include "launcher/hosts/host_pool.h"
#include "launcher/output/prompt.h"

namespace hvd {

class Breakpoints {
 public:
  struct Handlers {
    std::function<int(int worker)> rank_of;
    // Whether this process's standard input may have lines for a debugger.
    std::function<bool()> has_input;
    // This runs for the first stop, and again once no process is stopped any more.
    std::function<void(bool is_held)> on_hold;
    std::function<void(const std::string&)> announce;
  };

  // `attach` is the command that also gives the prompt. If there is none, a debugger quits when it
  // cannot have input.
  Breakpoints(EventLoop& loop, HostPool& pool, std::string attach, Handlers handlers);

  // With `is_remote`, the prompt is at the hvdrun of the host's own node.
  void on_event(int host, const pb::Breakpoint& event, bool is_remote = false);
  void forget(int host);
  [[nodiscard]] bool is_held() const { return is_held_; }

  // These two are those of Prompt::Source.
  [[nodiscard]] Prompt::View view(uint64_t position) const;
  std::optional<uint64_t> type(uint64_t position, const std::string& line);

 private:
  struct Stop {
    int host = 0;
    pb::Breakpoint state;  // Its text is what the transcript lacks so far.
    bool is_announced = false;
  };

  [[nodiscard]] std::string describe(const Stop& stop) const;
  [[nodiscard]] std::string how_to_attach() const;
  void begin_hold(Stop& stop, bool is_remote);
  void remove(const std::function<bool(const Stop&)>& is_over);
  void update();
  void append(const std::string& text);
  void poll_prompt();
  [[nodiscard]] uint64_t end() const { return begin_ + transcript_.size(); }

  HostPool& pool_;
  std::string attach_;
  Handlers handlers_;
  std::list<Stop> stops_;
  Stop* turn_ = nullptr;
  bool is_reading_ = false;  // The transcript ends with the prompt of `turn_`.
  bool is_held_ = false;
  std::string transcript_;
  uint64_t begin_;  // The position of the transcript's first byte.
  uint64_t turn_begin_;
  std::optional<Prompt> prompt_;
  Timer step_timer_;
  Timer prompt_timer_;
};

}  // namespace hvd
