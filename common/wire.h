// The byte encoding of everything that workers send: LEB128 integers, little-endian doubles and
// length-prefixed strings.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "common/error.h"

namespace hvd {

static_assert(std::endian::native == std::endian::little, "tensors cross hosts unconverted");

// Appends to a string that the caller owns, so that hot paths can reuse its capacity.
class WireWriter {
 public:
  explicit WireWriter(std::string& out) : out_(out) {}

  WireWriter& number(uint64_t value) {
    for (; value >= 0x80; value >>= 7) out_ += static_cast<char>(value | 0x80);
    out_ += static_cast<char>(value);
    return *this;
  }
  WireWriter& real(double value) {
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  WireWriter& bytes(std::string_view value) {
    number(value.size());
    out_ += value;
    return *this;
  }

 private:
  std::string& out_;
};

// Reads what WireWriter wrote. Truncated or oversized input throws.
class WireReader {
 public:
  explicit WireReader(std::string_view input) : rest_(input) {}

  uint64_t number() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= static_cast<uint64_t>(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    malformed();
  }
  // Reads a number that must fit a non-negative int.
  int index() {
    const uint64_t value = number();
    if (value > INT32_MAX) malformed();
    return static_cast<int>(value);
  }
  // Reads the length of a list. Each item takes a byte or more, so the result is safe to reserve.
  size_t count() {
    const uint64_t value = number();
    if (value > rest_.size()) malformed();
    return value;
  }
  double real() {
    double value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view bytes() { return take(number()); }

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  [[noreturn]] static void malformed() { fail(ErrorKind::system, "received a malformed message"); }

  std::string_view take(uint64_t size) {
    if (size > rest_.size()) malformed();
    const std::string_view head = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return head;
  }

  std::string_view rest_;
};

// On a stream, each message follows its 32-bit length.
inline constexpr size_t kLengthBytes = sizeof(uint32_t);

// Appends what `write` appends to `out`, with its length in front.
template <typename Write>
void append_with_length(std::string& out, Write write) {
  const size_t start = out.size();
  out.append(kLengthBytes, '\0');
  write();
  const auto length = static_cast<uint32_t>(out.size() - start - kLengthBytes);
  std::memcpy(&out[start], &length, kLengthBytes);
}

inline std::string with_length(std::string_view message) {
  std::string out;
  append_with_length(out, [&] { out += message; });
  return out;
}

// Returns the first message of `stream`, if all of it has arrived. Throws above `max_bytes`.
inline std::optional<std::string_view> first_with_length(std::string_view stream,
                                                         size_t max_bytes = size_t{1} << 30) {
  uint32_t length = 0;
  if (stream.size() < kLengthBytes) return std::nullopt;
  std::memcpy(&length, stream.data(), kLengthBytes);
  if (length > max_bytes) fail(ErrorKind::system, "received a message of ", length, " bytes");
  if (stream.size() < kLengthBytes + length) return std::nullopt;
  return stream.substr(kLengthBytes, length);
}

}  // namespace hvd
