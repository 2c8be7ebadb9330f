// How two ranks prove to each other that they hold the job's secret. Every message has a fixed
// size, and nothing in one is interpreted until its proof holds:
//
//   client                                    server
//   nonce C                              ->
//                                        <-   nonce S, proof(C, S, server's rank)
//   link id, proof(C, S, link id, rank)  ->
//
// The server proves itself first, so that a client can try several addresses at once and keep the
// one that leads to the right process. Proofs cover the generation, which shuts out older ones.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/transport/link.h"

namespace hvd {

// SipHash-2-4 with a 16-byte key and a 16-byte result: a message authentication code small enough
// to spare the runtime a cryptography library, which would clash with the frameworks' own.
std::string siphash128(std::string_view key, std::string_view message);

struct LinkId {
  uint64_t context_id = 0;
  LinkPurpose purpose = LinkPurpose::data;
  int32_t client = 0;  // The rank that dials.

  auto operator<=>(const LinkId&) const = default;
};

class Handshake {
 public:
  static constexpr size_t kNonceBytes = 16;
  static constexpr size_t kServerHelloBytes = 32;
  static constexpr size_t kClientProofBytes = sizeof(LinkId) + 16;

  Handshake(std::string secret, uint64_t generation, int server)
      : secret_(std::move(secret)), generation_(generation), server_(server) {}

  // The client calls these two. The second returns nothing if the hello is not the right server's.
  std::string client_hello();
  std::optional<std::string> client_proof(std::string_view server_hello, const LinkId& link);

  // The server calls these two. The second returns nothing if the proof is wrong.
  std::string server_hello(std::string_view client_hello);
  [[nodiscard]] std::optional<LinkId> verify(std::string_view client_proof) const;

 private:
  [[nodiscard]] std::string proof(char role, std::string_view subject) const;

  std::string secret_;
  uint64_t generation_;
  int server_;
  std::string nonces_;
};

}  // namespace hvd
