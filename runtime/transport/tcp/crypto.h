// The runtime's cryptography, all of which is OpenSSL's: HKDF with SHA-256, and AES-128-GCM.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct evp_cipher_ctx_st;

namespace hvd {

inline constexpr size_t kKeyBytes = 16;
inline constexpr size_t kTagBytes = 16;

// Returns kKeyBytes that only a holder of `secret` can compute, and that differ for each `info`.
std::string derive_key(std::string_view secret, std::string_view info);

// The comparison takes the same time wherever the two differ.
bool same_secret(std::string_view a, std::string_view b);

// One direction of a connection. Records are numbered from 0 and a record's number is its nonce, so
// one that is repeated, left out or moved fails its tag.
class RecordCipher {
 public:
  enum class Direction { seal, open };

  // The key changes after each `records_per_key`, because GCM limits what one key may protect.
  RecordCipher(Direction direction, std::string secret, uint64_t records_per_key);

  // A record takes begin(), then any authenticate(), then any crypt(), and then its tag.
  void begin();
  void authenticate(std::span<const std::byte> bytes);
  // `to` may be `from`.
  void crypt(std::byte* to, const std::byte* from, size_t bytes);
  void write_tag(std::byte* tag);
  [[nodiscard]] bool verify_tag(const std::byte* tag);

  // Returns the opposite direction, whose next record is the one numbered `record`.
  [[nodiscard]] RecordCipher reverse(uint64_t record) const;
  [[nodiscard]] uint64_t next_record() const { return next_record_; }

 private:
  struct Free {
    void operator()(evp_cipher_ctx_st* context) const;
  };

  Direction direction_;
  std::string secret_;
  uint64_t records_per_key_;
  uint64_t next_record_ = 0;
  uint64_t key_number_ = UINT64_MAX;
  std::unique_ptr<evp_cipher_ctx_st, Free> context_;
};

}  // namespace hvd
