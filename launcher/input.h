// The launcher's standard input, on its way to rank 0.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class Input {
 public:
  using Taker = std::function<void(const std::string& bytes)>;

  explicit Input(EventLoop& loop);

  // False for /dev/null, and after the end.
  [[nodiscard]] bool is_open() const { return open_; }
  // `taker` gets the next piece, which is empty at the end. Nothing is read until it is asked for.
  void read(Taker taker);
  // A piece that is on its way stays for the next read().
  void cancel() { taker_ = nullptr; }

 private:
  void deliver();

  EventLoop& loop_;
  Taker taker_;
  std::optional<std::string> piece_;
  bool open_;
  bool reading_ = false;
};

}  // namespace hvd
