#include "runtime/transport/tcp/handshake.h"

#include <type_traits>

#include "common/random.h"
#include "common/wire.h"

namespace hvd {
namespace {

template <typename Subject>
std::string_view bytes_of(const Subject& subject) {
  static_assert(std::has_unique_object_representations_v<Subject>, "it is sent as its bytes");
  return {reinterpret_cast<const char*>(&subject), sizeof subject};
}

}  // namespace

Handshake::Handshake(std::string secret, uint64_t generation, int server)
    : secret_(std::move(secret)) {
  WireWriter(transcript_).number(generation).number(server);
}

std::string Handshake::derive(char purpose) const {
  return derive_key(secret_, purpose + transcript_);
}

// The transcript grows with each message, so no proof can stand in for another.
std::string Handshake::with_proof(std::string_view subject) {
  transcript_ += subject;
  return cat(subject, derive('P'));
}

bool Handshake::verify(std::string_view message) {
  return same_secret(message, with_proof(message.substr(0, message.size() - kKeyBytes)));
}

template <typename Subject>
std::optional<Subject> Handshake::read(std::string_view message) {
  if (!verify(message)) return std::nullopt;
  Subject subject;
  message.copy(reinterpret_cast<char*>(&subject), sizeof subject);
  encrypt_ = encrypt_ || subject.encrypt != 0;
  return subject;
}

std::string Handshake::client_hello() {
  is_client_ = true;
  std::string nonce = random_bytes(kNonceBytes);
  transcript_ += nonce;
  return nonce;
}

std::string Handshake::server_hello(std::string_view client_hello) {
  transcript_ += client_hello;
  return with_proof(random_bytes(kNonceBytes));
}

std::optional<std::string> Handshake::request(std::string_view server_hello,
                                              const LinkRequest& request) {
  if (!verify(server_hello)) return std::nullopt;
  encrypt_ = request.encrypt != 0;
  return with_proof(bytes_of(request));
}

std::optional<LinkRequest> Handshake::read_request(std::string_view message) {
  return read<LinkRequest>(message);
}

std::string Handshake::reply(const LinkReply& reply) {
  encrypt_ = encrypt_ || reply.encrypt != 0;
  return with_proof(bytes_of(reply));
}

std::optional<LinkReply> Handshake::read_reply(std::string_view message) {
  return read<LinkReply>(message);
}

ConnectionKeys Handshake::keys() const {
  return {.outgoing = derive(is_client_ ? 'C' : 'S'),
          .incoming = derive(is_client_ ? 'S' : 'C'),
          .encrypt = encrypt_};
}

}  // namespace hvd
