#include "runtime/transport/tcp/handshake.h"

#include <type_traits>

#include "common/random.h"
#include "common/wire.h"

namespace hvd {
namespace {

static_assert(std::has_unique_object_representations_v<LinkId>, "it is sent as its bytes");

// The comparison takes the same time wherever the two differ.
bool same_proof(std::string_view a, std::string_view b) {
  unsigned difference = a.size() == b.size() ? 0 : 1;
  for (size_t i = 0; i < a.size() && i < b.size(); ++i)
    difference |= static_cast<uint8_t>(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace

std::string Handshake::proof(char role, std::string_view subject) const {
  std::string message(1, role);
  WireWriter(message).number(generation_).number(server_).bytes(nonces_).bytes(subject);
  return siphash128(secret_, message);
}

std::string Handshake::client_hello() {
  nonces_ = random_bytes(kNonceBytes);
  return nonces_;
}

std::string Handshake::server_hello(std::string_view client_hello) {
  const std::string mine = random_bytes(kNonceBytes);
  nonces_ = cat(client_hello, mine);
  return mine + proof('A', "");
}

std::optional<std::string> Handshake::client_proof(std::string_view server_hello,
                                                   const LinkId& link) {
  nonces_ += server_hello.substr(0, kNonceBytes);
  if (!same_proof(server_hello.substr(kNonceBytes), proof('A', ""))) return std::nullopt;
  const std::string subject(reinterpret_cast<const char*>(&link), sizeof link);
  return subject + proof('C', subject);
}

std::optional<LinkId> Handshake::verify(std::string_view client_proof) const {
  const std::string_view subject = client_proof.substr(0, sizeof(LinkId));
  if (!same_proof(client_proof.substr(sizeof(LinkId)), proof('C', subject))) return std::nullopt;
  LinkId link;
  subject.copy(reinterpret_cast<char*>(&link), sizeof link);
  return link;
}

}  // namespace hvd
