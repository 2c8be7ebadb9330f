#include "runtime/transport/tcp/crypto.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include <array>

#include "common/wire.h"

namespace hvd {
namespace {

void check(bool succeeded) {
  if (succeeded) return;
  std::array<char, 256> text{};
  ::ERR_error_string_n(::ERR_get_error(), text.data(), text.size());
  fail(ErrorKind::system, "OpenSSL failed: ", text.data());
}

// A private copy of OpenSSL must not load the host's configuration, whose plugins are for another
// copy, nor free itself at exit while the runtime's threads still run.
void start_openssl() {
#ifdef HVDRUN_PRIVATE_OPENSSL
  static const int started =
      ::OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
  check(started == 1);
#endif
}

template <typename Byte>
auto* octets(Byte* bytes) {
  using Octet = std::conditional_t<std::is_const_v<Byte>, const unsigned char, unsigned char>;
  return reinterpret_cast<Octet*>(bytes);
}

}  // namespace

std::string derive_key(std::string_view secret, std::string_view info) {
  start_openssl();
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&::EVP_PKEY_CTX_free)> context(
      ::EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), ::EVP_PKEY_CTX_free);
  std::string key(kKeyBytes, '\0');
  size_t length = key.size();
  const std::span<const char> input(secret), label(info);
  EVP_PKEY_CTX* const hkdf = context.get();
  check(hkdf != nullptr && ::EVP_PKEY_derive_init(hkdf) > 0 &&
        EVP_PKEY_CTX_set_hkdf_md(hkdf, ::EVP_sha256()) > 0 &&
        EVP_PKEY_CTX_set1_hkdf_key(hkdf, octets(input.data()), input.size()) > 0 &&
        EVP_PKEY_CTX_add1_hkdf_info(hkdf, octets(label.data()), label.size()) > 0 &&
        ::EVP_PKEY_derive(hkdf, octets(key.data()), &length) > 0);
  return key;
}

bool same_secret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && ::CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

void RecordCipher::Free::operator()(EVP_CIPHER_CTX* context) const {
  ::EVP_CIPHER_CTX_free(context);
}

RecordCipher::RecordCipher(Direction direction, std::string secret, uint64_t records_per_key)
    : direction_(direction), secret_(std::move(secret)), records_per_key_(records_per_key) {
  start_openssl();
  context_.reset(::EVP_CIPHER_CTX_new());
  check(context_ && ::EVP_CipherInit_ex(context_.get(), ::EVP_aes_128_gcm(), nullptr, nullptr,
                                        nullptr, direction == Direction::seal ? 1 : 0) == 1);
}

void RecordCipher::begin() {
  const uint64_t record = next_record_++;
  std::string key;
  if (const uint64_t number = record / records_per_key_; number != key_number_) {
    key = derive_key(secret_, cat("key ", number));
    key_number_ = number;
  }
  std::array<unsigned char, 12> nonce{};
  std::memcpy(nonce.data(), &record, sizeof record);
  check(::EVP_CipherInit_ex(context_.get(), nullptr, nullptr,
                            key.empty() ? nullptr : octets(key.data()), nonce.data(), -1) == 1);
}

void RecordCipher::authenticate(std::span<const std::byte> bytes) {
  crypt(nullptr, bytes.data(), bytes.size());
}

void RecordCipher::crypt(std::byte* to, const std::byte* from, size_t bytes) {
  int written = 0;
  check(bytes == 0 || ::EVP_CipherUpdate(context_.get(), octets(to), &written, octets(from),
                                         static_cast<int>(bytes)) == 1);
}

void RecordCipher::write_tag(std::byte* tag) {
  int written = 0;
  check(::EVP_CipherFinal_ex(context_.get(), octets(tag), &written) == 1 &&
        ::EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag) == 1);
}

bool RecordCipher::verify_tag(const std::byte* tag) {
  check(::EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes,
                              const_cast<std::byte*>(tag)) == 1);
  int written = 0;
  unsigned char nothing = 0;
  if (::EVP_CipherFinal_ex(context_.get(), &nothing, &written) == 1) return true;
  ::ERR_clear_error();
  return false;
}

RecordCipher RecordCipher::reverse(uint64_t record) const {
  RecordCipher opposite(direction_ == Direction::seal ? Direction::open : Direction::seal, secret_,
                        records_per_key_);
  opposite.next_record_ = record;
  return opposite;
}

}  // namespace hvd
