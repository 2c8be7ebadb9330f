// The messages that wait for one gRPC stream. gRPC allows one write at a time, and none before the
// stream is open. A write costs both ends far more than a small message does, so those that wait go
// in one batch.
#pragma once

#include <deque>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "common/callback_scope.h"

namespace hvd {

template <typename Message>
class WriteQueue {
 public:
  // A batch ends with the message that brings it to this size. The reader holds a whole batch.
  static constexpr size_t kBatchBytes = size_t{16} << 10;

  // It may move from the messages. `done` must not run once the queue is gone.
  using Write = std::function<void(std::span<Message> batch, std::function<void(bool ok)> done)>;

  explicit WriteQueue(EventLoop& loop) : scope_(loop) {}

  void open(Write write, Callback on_empty) {
    write_ = std::move(write);
    on_empty_ = std::move(on_empty);
    flush();
  }

  void push(Message message, size_t bytes) {
    waiting_.emplace_back(std::move(message), bytes);
    // The messages that the caller has yet to push join this one.
    if (size() == 1) scope_.post([this] { flush(); });
  }

  // Begins a write now, unless one is under way.
  void flush() {
    if (!write_ || writing_ > 0 || waiting_.empty()) return;
    std::vector<Message> batch;
    for (size_t bytes = 0; bytes < kBatchBytes && !waiting_.empty(); waiting_.pop_front()) {
      batch.push_back(std::move(waiting_.front().first));
      bytes += waiting_.front().second;
    }
    writing_ = batch.size();
    write_(batch, [this](bool ok) {
      if (!ok) return;  // The stream's reader reports the loss.
      writing_ = 0;
      waiting_.empty() ? on_empty_() : flush();
    });
  }

  // Drops a write that has not begun.
  void close() { scope_.cancel(); }

  // This counts the messages that are being written too.
  [[nodiscard]] size_t size() const { return writing_ + waiting_.size(); }

 private:
  Write write_;
  Callback on_empty_;
  std::deque<std::pair<Message, size_t>> waiting_;
  size_t writing_ = 0;
  CallbackScope scope_;
};

}  // namespace hvd
