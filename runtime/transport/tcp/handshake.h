// How two ranks prove to each other that they hold the job's secret, and agree on the keys of one
// connection. Every message has a fixed size, and nothing in one is interpreted until its proof
// holds:
//
//   client                 server
//   nonce             ->
//                     <-   nonce, proof
//   request, proof    ->
//                     <-   reply, proof
//
// Each proof and key is derived from the secret, the generation, the server's rank and all that was
// said before it. The server proves itself first, so that a client can try several addresses at
// once and keep the one that leads to the right process.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/transport/link.h"
#include "runtime/transport/tcp/record_stream.h"

namespace hvd {

struct LinkId {
  uint64_t context_id = 0;
  LinkPurpose purpose = LinkPurpose::data;
  int32_t higher = 0;  // The rank that makes the link's connections.
  int32_t lower = 0;
  uint32_t serial = 0;  // Counts the earlier links that had the same other fields.

  auto operator<=>(const LinkId&) const = default;
};

struct LinkRequest {
  enum class Kind : uint16_t {
    open,
    resume,
    // The lower rank has lost the connection, and asks for another. So only one end makes them, and
    // two can never cross.
    call_back,
  };

  LinkId link;
  StreamPosition position;
  // The higher rank numbers a link's connections. A call_back names the one that was lost.
  uint32_t connection = 1;
  Kind kind = Kind::open;
  uint16_t encrypt = 1;  // A connection is encrypted if either end asks for that.
};

struct LinkReply {
  enum class Status : uint32_t { accepted, link_is_gone };

  StreamPosition position;
  Status status = Status::accepted;
  uint32_t encrypt = 1;
};

class Handshake {
 public:
  static constexpr size_t kNonceBytes = 16;
  static constexpr size_t kServerHelloBytes = kNonceBytes + kKeyBytes;
  static constexpr size_t kRequestBytes = sizeof(LinkRequest) + kKeyBytes;
  static constexpr size_t kReplyBytes = sizeof(LinkReply) + kKeyBytes;

  Handshake(std::string secret, uint64_t generation, int server);

  // The client calls these in order. The last two return nothing if the proof is wrong.
  std::string client_hello();
  std::optional<std::string> request(std::string_view server_hello, const LinkRequest& request);
  std::optional<LinkReply> read_reply(std::string_view message);

  // The server calls these in order. The second returns nothing if the proof is wrong.
  std::string server_hello(std::string_view client_hello);
  std::optional<LinkRequest> read_request(std::string_view message);
  std::string reply(const LinkReply& reply);

  // Either end calls this last.
  [[nodiscard]] ConnectionKeys keys() const;

 private:
  [[nodiscard]] std::string derive(char purpose) const;
  std::string with_proof(std::string_view subject);
  bool verify(std::string_view message);
  template <typename Subject>
  std::optional<Subject> read(std::string_view message);

  std::string secret_;
  std::string transcript_;
  bool is_client_ = false;
  bool encrypt_ = false;
};

// An authenticated connection, on which nothing has been sent since the handshake.
struct Connection {
  Descriptor socket;
  Handshake handshake;
};

}  // namespace hvd
