// The launcher's standard input, on its way to rank 0. Others may read it after us, such as a
// shell's `while read`, so only what rank 0 has read is consumed. A file, pipe or socket is peeked
// at. A terminal cannot be, so it is read only when rank 0 waits for it.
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
    // This gets the next chunk, which is empty at the end. The chunk is not yet consumed.
    std::function<void(const std::string& bytes)> on_chunk;
    // This runs if there is a chunk that cannot be peeked at, which read() would fetch.
    Callback on_offer;
  };

  explicit Input(EventLoop& loop);

  // Returns false for /dev/null, and after the end.
  [[nodiscard]] bool is_open() const { return open_; }
  [[nodiscard]] static bool is_terminal();
  // In the background, what is typed is for another program.
  [[nodiscard]] static bool is_in_background();
  // Calls one of the reader's two functions, once.
  void peek(Reader reader);
  // Accepts an offer. That may end in another offer, if someone else has read the chunk.
  void read(Reader reader);
  // Consumes as much of the chunk as rank 0 has read. Returns whether that was all of it.
  bool consume(size_t bytes);
  // A chunk that is being fetched stays for the next peek().
  void cancel() { reader_.reset(); }

 private:
  enum class Kind { file, pipe, socket, terminal };
  class Fetcher;

  void fetch(Reader reader, bool may_read);
  void deliver();

  Kind kind_;
  std::shared_ptr<Fetcher> fetcher_;
  std::optional<Reader> reader_;
  std::optional<std::string> chunk_;
  bool open_;
  bool fetching_ = false;
};

}  // namespace hvd
