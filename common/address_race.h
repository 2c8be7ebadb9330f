#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace hvd {

// Tries several addresses side by side, as Happy Eyeballs does, so that one that does not answer
// holds up no other. The race numbers and starts the attempts, and records why each has failed. The
// caller owns their sockets, and decides what an attempt must prove to win.
class AddressRace {
 public:
  // An attempt starts `head_start` after the previous one, or as soon as no other is running.
  explicit AddressRace(size_t count, std::chrono::milliseconds head_start = {})
      : attempts_(count), head_start_(head_start) {}

  // Calls `start` for each attempt that is due. An Error from it ends only that attempt.
  void start_due(const std::function<void(size_t attempt)>& start);
  void end(size_t attempt, std::string problem = "") {
    attempts_[attempt] = {.problem = std::move(problem)};
  }
  [[nodiscard]] bool all_ended() const { return started_ == attempts_.size() && !any_running(); }
  // Returns "label: problem" for each attempt that has started.
  [[nodiscard]] std::vector<std::string> report(const std::vector<std::string>& labels) const;

  // For a caller without an event loop: wait() returns the attempts whose sockets are ready.
  void watch(size_t attempt, int socket, short events) {
    attempts_[attempt].watched = {socket, events, 0};
  }
  [[nodiscard]] std::vector<size_t> wait(std::chrono::milliseconds timeout) const;

 private:
  struct Attempt {
    bool is_running = false;
    pollfd watched{-1, 0, 0};
    std::string problem = "no answer";
  };

  [[nodiscard]] bool any_running() const {
    return std::ranges::any_of(attempts_, &Attempt::is_running);
  }

  std::vector<Attempt> attempts_;
  size_t started_ = 0;
  std::chrono::milliseconds head_start_;
  std::chrono::steady_clock::time_point next_start_;
};

}  // namespace hvd
