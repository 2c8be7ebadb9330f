#include "runtime/transport/tcp/record_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace hvd {
namespace {

// An end that has nothing to send acknowledges after this fraction of the window, or after this
// many records.
constexpr size_t kAcknowledgementsPerWindow = 16;
constexpr size_t kRecordsPerAcknowledgement = 256;
// Until a header has said how long its record is, this much is read. The excess has to be moved.
constexpr size_t kFirstReadBytes = size_t{20} << 10;

}  // namespace

size_t IoCursor::left(size_t limit) const {
  size_t bytes = 0;
  for (const iovec& part : parts_) {
    bytes += part.iov_len;
    if (bytes >= offset_ + limit) return limit;
  }
  return bytes - offset_;
}

std::span<std::byte> IoCursor::take(size_t limit) {
  const iovec& part = parts_.front();
  const std::span bytes(static_cast<std::byte*>(part.iov_base) + offset_,
                        std::min(limit, part.iov_len - offset_));
  taken_ += bytes.size();
  offset_ += bytes.size();
  if (offset_ == part.iov_len) {
    parts_ = parts_.subspan(1);
    offset_ = 0;
  }
  return bytes;
}

bool RecordStream::resume(const ConnectionKeys& keys, const StreamPosition& theirs) {
  const auto is_needless = [&](const Outgoing& record) {
    return record.length == 0 || record.end <= theirs.received;
  };
  const auto first = std::ranges::find_if_not(outgoing_, is_needless);
  if (theirs.received != (first == outgoing_.end() ? sent_ : first->end - first->length) ||
      theirs.consumed > theirs.received || theirs.sent < received_) {
    return false;
  }
  std::erase_if(outgoing_, is_needless);
  acknowledged_ = std::max(acknowledged_, theirs.consumed);
  first_unsent_ = sent_of_first_ = inbox_begin_ = inbox_end_ = 0;
  inbox_.reset();

  // The records exist only as they were sent, so each is opened with the old key and sealed again.
  const auto payload_of = [](const Outgoing& record) {
    return iovec{&record.bytes[kHeaderBytes], record.length};
  };
  std::optional<RecordCipher> old;
  for (const Outgoing& record : outgoing_) {
    if (!old || old->next_record() != record.number) old = sealer_->reverse(record.number);
    const iovec payload = payload_of(record);
    IoCursor in_place({&payload, 1});
    if (!unseal(*old, record.bytes.get(), record.length, in_place)) return false;
  }
  sealer_.emplace(RecordCipher::Direction::seal, keys.outgoing, limits_.records_per_key);
  opener_.emplace(RecordCipher::Direction::open, keys.incoming, limits_.records_per_key);
  encrypt_ = keys.encrypt;
  for (Outgoing& record : outgoing_) {
    const iovec payload = payload_of(record);
    IoCursor in_place({&payload, 1});
    seal(record, in_place, 0);
  }
  // The position in the handshake may be older than the last acknowledgement, which may be lost.
  if (IoCursor nothing; is_closing_ || consumed_ > 0) {
    queue(nothing, 0, is_closing_ ? Header::kClose : 0);
  }
  return true;
}

void RecordStream::write(IoCursor& from) {
  queue(from, from.left(limits_.payload_bytes), 0);
}

void RecordStream::write_close() {
  is_closing_ = true;
  kept_.clear();
  IoCursor nothing;
  queue(nothing, 0, Header::kClose);
}

void RecordStream::queue(IoCursor& from, size_t length, uint32_t flags) {
  Outgoing record{pool_.take(length + kOverheadBytes), length, sent_ + length};
  seal(record, from, flags);
  outgoing_.push_back(std::move(record));
  sent_ += length;
}

void RecordStream::seal(Outgoing& record, IoCursor& from, uint32_t flags) {
  const uint32_t word = static_cast<uint32_t>(record.length) | flags;
  const Header header{word, ~word, consumed_};
  told_consumed_ = consumed_;
  records_untold_ = 0;
  std::memcpy(record.bytes.get(), &header, kHeaderBytes);
  std::byte* const payload = &record.bytes[kHeaderBytes];
  record.number = sealer_->next_record();
  sealer_->begin();
  sealer_->authenticate({record.bytes.get(), kHeaderBytes});
  for (size_t done = 0; done < record.length;) {
    const std::span<std::byte> part = from.take(record.length - done);
    if (encrypt_) {
      sealer_->crypt(payload + done, part.data(), part.size());
    } else if (part.data() != payload + done) {
      std::ranges::copy(part, payload + done);
    }
    done += part.size();
  }
  if (!encrypt_) sealer_->authenticate({payload, record.length});
  sealer_->write_tag(payload + record.length);
}

// Decrypting and verifying are one pass, so what a corrupt record has left in `to` is wiped.
bool RecordStream::unseal(RecordCipher& cipher, const std::byte* record, size_t length,
                          IoCursor& to) const {
  const std::byte* const payload = record + kHeaderBytes;
  const auto for_each_part = [length](IoCursor& cursor, auto act) {
    for (size_t done = 0; done < length;) {
      const std::span<std::byte> part = cursor.take(length - done);
      act(part, done);
      done += part.size();
    }
  };
  cipher.begin();
  cipher.authenticate({record, kHeaderBytes + (encrypt_ ? 0 : length)});
  IoCursor moved = to;
  for_each_part(moved, [&](std::span<std::byte> part, size_t offset) {
    if (encrypt_) {
      cipher.crypt(part.data(), payload + offset, part.size());
    } else if (part.data() != payload + offset) {
      std::memcpy(part.data(), payload + offset, part.size());
    }
  });
  if (!cipher.verify_tag(payload + length)) {
    IoCursor again = to;
    for_each_part(again, [](auto part, size_t) { std::ranges::fill(part, std::byte{}); });
    return false;
  }
  to = moved;
  return true;
}

bool RecordStream::expects_acknowledgement() const {
  return sent_ - acknowledged_ > 2 * limits_.window_bytes / kAcknowledgementsPerWindow ||
         outgoing_.size() > 2 * kRecordsPerAcknowledgement;
}

std::span<const std::byte> RecordStream::unsent() const {
  if (first_unsent_ == outgoing_.size()) return {};
  const Outgoing& record = outgoing_[first_unsent_];
  return {&record.bytes[sent_of_first_], record.length + kOverheadBytes - sent_of_first_};
}

void RecordStream::mark_sent(size_t bytes) {
  sent_of_first_ += bytes;
  if (!unsent().empty()) return;
  ++first_unsent_;
  sent_of_first_ = 0;
  release_acknowledged();
}

void RecordStream::release_acknowledged() {
  for (; first_unsent_ > 0 && outgoing_.front().end <= acknowledged_; --first_unsent_) {
    outgoing_.pop_front();
  }
  // Acknowledgements are not kept, or they would pile up behind one unacknowledged record.
  if (first_unsent_ > 0 && first_unsent_ == outgoing_.size() && outgoing_.back().length == 0) {
    outgoing_.pop_back();
    --first_unsent_;
  }
}

std::optional<RecordStream::Header> RecordStream::header() const {
  if (inbox_end_ - inbox_begin_ < kHeaderBytes) return std::nullopt;
  Header header;
  std::memcpy(static_cast<void*>(&header), &inbox_[inbox_begin_], kHeaderBytes);
  return header;
}

std::span<std::byte> RecordStream::room() {
  const size_t capacity = buffer_bytes(limits_);
  if (!inbox_) inbox_ = pool_.take(capacity);
  if (inbox_begin_ > 0) {
    inbox_end_ -= inbox_begin_;
    std::memmove(inbox_.get(), &inbox_[std::exchange(inbox_begin_, 0)], inbox_end_);
  }
  const size_t wanted = std::max(missing() + kHeaderBytes, kFirstReadBytes);
  return {&inbox_[inbox_end_], std::min(wanted, capacity - inbox_end_)};
}

void RecordStream::mark_arrived(size_t bytes) {
  inbox_end_ += bytes;
  if (inbox_begin_ < inbox_end_) return;
  inbox_begin_ = inbox_end_ = 0;
  inbox_.reset();
}

size_t RecordStream::missing() const {
  const size_t arrived = inbox_end_ - inbox_begin_;
  if (arrived == 0) return 0;
  const size_t whole = header().value_or(Header()).length() + kOverheadBytes;
  return whole - std::min(whole, arrived);
}

RecordStream::Next RecordStream::next() const {
  const std::optional<Header> first = header();
  if (!first) return Next::incomplete;
  if (first->check != ~first->length_and_close || first->length() > limits_.payload_bytes) {
    return Next::corrupt;
  }
  if (missing() > 0) return Next::incomplete;
  return first->length() == 0 ? Next::empty : Next::data;
}

bool RecordStream::open(IoCursor& to) {
  if (next() == Next::corrupt) return false;
  const Header first = header().value_or(Header());
  const size_t length = first.length();
  const std::byte* const record = &inbox_[inbox_begin_];
  if (first.acknowledged > sent_) return false;
  const bool fits = kept_.empty() && to.left(length) == length;
  if (fits || length == 0) {
    if (!unseal(*opener_, record, length, to)) return false;
  } else {
    Kept kept{pool_.take(length), 0, length};
    const iovec whole{kept.bytes.get(), length};
    if (IoCursor into({&whole, 1}); !unseal(*opener_, record, length, into)) return false;
    if (!is_closing_) kept_.push_back(std::move(kept));
  }
  inbox_begin_ += length + kOverheadBytes;
  mark_arrived(0);
  received_ += length;
  has_peer_closed_ = has_peer_closed_ || (first.length_and_close & Header::kClose) != 0;
  acknowledged_ = std::max(acknowledged_, first.acknowledged);
  release_acknowledged();
  if (fits && length > 0) consume(length);
  return true;
}

void RecordStream::read(IoCursor& to) {
  while (!kept_.empty() && to.left(1) > 0) {
    Kept& first = kept_.front();
    const std::span<std::byte> part = to.take(first.end - first.begin);
    std::copy_n(&first.bytes[first.begin], part.size(), part.data());
    first.begin += part.size();
    if (first.begin == first.end) kept_.pop_front();
    consume(part.size());
  }
}

void RecordStream::consume(size_t bytes) {
  consumed_ += bytes;
  if (++records_untold_ >= kRecordsPerAcknowledgement ||
      consumed_ - told_consumed_ >= limits_.window_bytes / kAcknowledgementsPerWindow) {
    IoCursor nothing;
    queue(nothing, 0, 0);
  }
}

}  // namespace hvd
