#include "runtime/transport/tcp/handshake.h"

#include <bit>
#include <cstdint>

namespace hvd {
namespace {

// Returns up to eight bytes, little-endian.
uint64_t word_of(std::string_view bytes) {
  uint64_t word = 0;
  bytes.copy(reinterpret_cast<char*>(&word), sizeof word);
  return word;
}

struct SipState {
  uint64_t v0, v1, v2, v3;

  void rounds(int count) {
    for (; count > 0; --count) {
      v0 += v1;
      v2 += v3;
      v1 = std::rotl(v1, 13) ^ v0;
      v3 = std::rotl(v3, 16) ^ v2;
      v0 = std::rotl(v0, 32) + v3;
      v2 += v1;
      v1 = std::rotl(v1, 17) ^ v2;
      v3 = std::rotl(v3, 21) ^ v0;
      v2 = std::rotl(v2, 32);
    }
  }
  void absorb(uint64_t word) {
    v3 ^= word;
    rounds(2);
    v0 ^= word;
  }
  uint64_t squeeze() {
    rounds(4);
    return v0 ^ v1 ^ v2 ^ v3;
  }
};

}  // namespace

std::string siphash128(std::string_view key, std::string_view message) {
  const uint64_t k0 = word_of(key);
  const uint64_t k1 = word_of(key.substr(8));
  SipState state{k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d ^ 0xee, k0 ^ 0x6c7967656e657261,
                 k1 ^ 0x7465646279746573};
  const uint64_t length = message.size();
  for (; message.size() >= 8; message.remove_prefix(8)) state.absorb(word_of(message));
  state.absorb(word_of(message) | (length << 56));
  uint64_t words[2];
  state.v2 ^= 0xee;
  words[0] = state.squeeze();
  state.v1 ^= 0xdd;
  words[1] = state.squeeze();
  return {reinterpret_cast<const char*>(words), sizeof words};
}

}  // namespace hvd
