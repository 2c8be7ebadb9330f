// A stream of bytes in each direction that outlasts the connections which carry it. It does no I/O.
//
// The bytes travel in records: a header, a payload and a tag over both. A position counts payload
// bytes from the stream's start. Every header acknowledges the position that its sender's user has
// consumed. A sender keeps each record until it is acknowledged, and stops when a window's worth is
// not, which bounds both what it keeps and what the other end can have read ahead.
#pragma once

#include <sys/uio.h>

#include <deque>
#include <optional>

#include "runtime/base/settings.h"
#include "runtime/transport/tcp/crypto.h"
#include "runtime/transport/tcp/record_pool.h"

namespace hvd {

// What the two ends tell each other on a new connection.
struct StreamPosition {
  uint64_t sent = 0;
  uint64_t received = 0;  // Verified, though perhaps not yet consumed.
  uint64_t consumed = 0;
};

// These are good for one connection.
struct ConnectionKeys {
  std::string outgoing;
  std::string incoming;
  bool encrypt = true;  // Otherwise payloads are only authenticated.
};

// Walks through the memory of a list of parts.
class IoCursor {
 public:
  explicit IoCursor(std::span<const iovec> parts = {}) : parts_(parts) {}

  // Returns how many bytes are left, counting up to `limit`.
  [[nodiscard]] size_t left(size_t limit) const;
  // Passes the next contiguous bytes, at most `limit`. Some must be left.
  std::span<std::byte> take(size_t limit);
  [[nodiscard]] size_t taken() const { return taken_; }

 private:
  std::span<const iovec> parts_;
  size_t offset_ = 0;  // In the first part.
  size_t taken_ = 0;
};

class RecordStream {
 public:
  static constexpr size_t kHeaderBytes = 16;
  static constexpr size_t kOverheadBytes = kHeaderBytes + kTagBytes;
  // Returns the size that the pool's buffers must have.
  static size_t buffer_bytes(const RecordLimits& limits) {
    return limits.payload_bytes + kOverheadBytes + kHeaderBytes;
  }

  RecordStream(const RecordLimits& limits, RecordPool& pool) : limits_(limits), pool_(pool) {}

  [[nodiscard]] StreamPosition position() const { return {sent_, received_, consumed_}; }
  // Starts on a new connection, and queues again what the other end lacks. Nothing may be written
  // before the first call. Returns false if `theirs` cannot be this stream's other end.
  [[nodiscard]] bool resume(const ConnectionKeys& keys, const StreamPosition& theirs);

  // Queues a record with as much of `from` as one holds.
  void write(IoCursor& from);
  // Queues the last record. From now on, what arrives is dropped.
  void write_close();
  [[nodiscard]] bool has_window() const { return sent_ - acknowledged_ < limits_.window_bytes; }
  [[nodiscard]] bool is_acknowledged() const { return acknowledged_ == sent_; }
  // Returns whether so much is unacknowledged that the other end should have answered.
  [[nodiscard]] bool expects_acknowledgement() const;

  // These give the connection its next bytes, and say how many of them it took.
  [[nodiscard]] std::span<const std::byte> unsent() const;
  void mark_sent(size_t bytes);

  // These take bytes from the connection. Call them only while next() is `incomplete`.
  [[nodiscard]] std::span<std::byte> room();
  void mark_arrived(size_t bytes);
  // Returns how much is missing of a record that has begun to arrive, and otherwise 0.
  [[nodiscard]] size_t missing() const;

  enum class Next { incomplete, empty, data, corrupt };
  [[nodiscard]] Next next() const;
  // Verifies the next record, which must be whole. Its payload goes to `to` if that has room for
  // all of it, and is otherwise kept for read(). Returns false if the record is corrupt, after
  // which only resume() can go on.
  [[nodiscard]] bool open(IoCursor& to);
  // Moves kept bytes to `to`.
  void read(IoCursor& to);
  [[nodiscard]] bool has_peer_closed() const { return has_peer_closed_; }

 private:
  struct Header {
    static constexpr uint32_t kClose = 1U << 31;

    uint32_t length_and_close = 0;
    // The complement. A damaged length would make the reader wait for a tag that never comes.
    uint32_t check = 0;
    uint64_t acknowledged = 0;

    [[nodiscard]] size_t length() const { return length_and_close & ~kClose; }
  };
  static_assert(sizeof(Header) == kHeaderBytes);

  struct Outgoing {
    RecordPool::Buffer bytes;
    size_t length = 0;    // Of the payload.
    uint64_t end = 0;     // The position after it.
    uint64_t number = 0;  // On the present connection.
  };
  struct Kept {
    RecordPool::Buffer bytes;
    size_t begin = 0, end = 0;
  };

  void queue(IoCursor& from, size_t length, uint32_t flags);
  void seal(Outgoing& record, IoCursor& from, uint32_t flags);
  [[nodiscard]] bool unseal(RecordCipher& cipher, const std::byte* record, size_t length,
                            IoCursor& to) const;
  void release_acknowledged();
  void consume(size_t bytes);
  [[nodiscard]] std::optional<Header> header() const;

  const RecordLimits limits_;
  RecordPool& pool_;
  std::optional<RecordCipher> sealer_, opener_;
  bool encrypt_ = true;

  std::deque<Outgoing> outgoing_;
  size_t first_unsent_ = 0;  // In outgoing_.
  size_t sent_of_first_ = 0;
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;
  bool is_closing_ = false;

  RecordPool::Buffer inbox_;  // An idle stream has none.
  size_t inbox_begin_ = 0, inbox_end_ = 0;
  std::deque<Kept> kept_;
  uint64_t received_ = 0;
  uint64_t consumed_ = 0;
  uint64_t told_consumed_ = 0;
  size_t records_untold_ = 0;
  bool has_peer_closed_ = false;
};

}  // namespace hvd
