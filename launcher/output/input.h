// The launcher's standard input, on its way to rank 0. Others may read it after us, such as a
// shell's `while read`, so only what rank 0 has read is taken from it. A file, pipe or socket is
// looked at without being read. A terminal cannot be, so it is read only when rank 0 waits for it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/event_loop.h"

namespace hvd {

class Input {
 public:
  struct Reader {
    // The next piece, which is empty at the end. It is still to be consumed.
    std::function<void(const std::string& bytes)> on_piece;
    // There is a piece that cannot be looked at, and read() would fetch it.
    Callback on_offer;
  };

  explicit Input(EventLoop& loop);

  // False for /dev/null, and after the end.
  [[nodiscard]] bool is_open() const { return open_; }
  // Calls one of the two, once.
  void peek(Reader reader);
  // After an offer. It may end in another offer, if someone else has read the piece.
  void read(Reader reader);
  // Rank 0 has read this much of the piece. Returns whether that was all of it.
  bool consume(size_t bytes);
  // What is on its way stays for the next peek().
  void cancel() { reader_.reset(); }

 private:
  enum class Kind { file, pipe, socket, terminal };
  class Fetcher;

  void fetch(Reader reader, bool may_read);
  void deliver();

  Kind kind_;
  std::shared_ptr<Fetcher> fetcher_;
  std::optional<Reader> reader_;
  std::optional<std::string> piece_;
  bool open_;
  bool fetching_ = false;
};

}  // namespace hvd
