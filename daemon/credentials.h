// A credentials file: who its holder is, the key that proves it, and the authority that it trusts.
#pragma once

#include <ctime>
#include <memory>
#include <string>
#include <vector>

#include "rpc/tls.h"

namespace hvd {

// A host's certificate is only for servers and a user's only for clients. Jobs can read their
// agent's key, and this keeps them from using it to start jobs elsewhere.
enum class Role { authority, host, user };

using Certificate = std::shared_ptr<X509>;

struct Credentials {
  std::string path;
  std::shared_ptr<EVP_PKEY> key;
  Certificate certificate;
  Certificate authority;
};

// Refuses a file that others can read, and one of another role.
Credentials read_credentials(const std::string& path, Role role);
// Tells by the first line. It is false for what is no regular file, or cannot be read.
bool holds_credentials(const std::string& path);
std::string format_credentials(const Credentials& credentials);
// Refuses credentials that are not valid now.
void check_dates(const Credentials& credentials);

// Returns a server's context for a host, and a client's for a user. Each requires the other role.
TlsContext tls_context_of(const Credentials& credentials);

// Returns the name of the host, user or authority, and then any aliases of a host.
std::vector<std::string> names_of(const Certificate& certificate);
bool is_for_host(const Certificate& certificate, const std::string& name);
// Returns a time such as "2031-05-17 09:30 UTC".
std::string expiry_of(const Certificate& certificate);
std::time_t expiry_time_of(const Certificate& certificate);
bool has_expired(const Certificate& certificate);
// This becomes true two weeks ahead, which leaves time to renew the certificate.
bool expires_soon(const Certificate& certificate);

inline constexpr const char* kHowToRenew = "renew it with hvdrun credentials --renew";

// These ALPN names say what a connection is for.
inline constexpr std::string_view kJobProtocol = "hvdrun-agent";
inline constexpr std::string_view kHealthProtocol = "h2";

}  // namespace hvd
