#include "daemon/credentials.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include "common/address.h"
#include "common/io.h"
#include "common/strings.h"
#include "config/text/text_file.h"
#include "config/text/values.h"

namespace hvd {
namespace {

// These make the first line. PEM readers skip it, so other TLS clients can use the file as it is.
constexpr std::string_view kFormat = "hvdrun-credentials";
constexpr std::string_view kVersion = "1";

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;

Bio reader_of(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

int no_password(char*, int, int, void*) {
  return -1;
}

Role role_of(const Certificate& certificate) {
  if (X509_check_ca(certificate.get()) != 0) return Role::authority;
  const bool serves = (X509_get_extended_key_usage(certificate.get()) & XKU_SSL_SERVER) != 0;
  return serves ? Role::host : Role::user;
}

const char* role_possessive(Role role) {
  return role == Role::authority ? "the authority's" : role == Role::host ? "a host's" : "a user's";
}

void check_format(const std::string& text, const std::string& path) {
  const auto words = split_words(trim(text).substr(0, 100));
  if (words.size() < 2 || words[0] != kFormat) {
    reject(path, " was not made by hvdrun credentials: its first line is not '", kFormat, ' ',
           kVersion, "'");
  }
  if (words[1] != kVersion) {
    reject(path, ": this hvdrun reads credentials of version ", kVersion, ", not ",
           in_quotes(words[1]));
  }
}

// A group may read, because that is how systemd and Kubernetes hand a secret to a service.
void check_mode(const std::string& path) {
  struct stat info{};
  if (::stat(path.c_str(), &info) != 0 || (info.st_mode & (S_IRWXO | S_IWGRP)) == 0) return;
  reject(path, " holds a private key, but is open to other users; run chmod 600 ",
         shell_quote(path));
}

std::string text_of(const ASN1_TIME* time) {
  std::tm parts{};
  ASN1_TIME_to_tm(time, &parts);
  char text[32];
  return {text, std::strftime(text, sizeof text, "%Y-%m-%d %H:%M UTC", &parts)};
}

bool expires_before(const Certificate& certificate, std::time_t time) {
  return ASN1_TIME_cmp_time_t(X509_get0_notAfter(certificate.get()), time) < 0;
}

std::string alpn_entry(std::string_view protocol) {
  return cat(static_cast<char>(protocol.size()), protocol);
}

int choose_protocol(SSL*, const unsigned char** out, unsigned char* out_size,
                    const unsigned char* offered, unsigned offered_size, void*) {
  static const std::string ours = alpn_entry(kJobProtocol) + alpn_entry(kHealthProtocol);
  const int result = SSL_select_next_proto(const_cast<unsigned char**>(out), out_size,
                                           reinterpret_cast<const unsigned char*>(ours.data()),
                                           ours.size(), offered, offered_size);
  return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

}  // namespace

Credentials read_credentials(const std::string& path, Role role) {
  const std::string text = read_text_file(path);
  check_format(text, path);
  check_mode(path);
  const Bio certificates = reader_of(text);
  const auto next = [&]() -> Certificate {
    return {PEM_read_bio_X509(certificates.get(), nullptr, no_password, nullptr), X509_free};
  };
  const Credentials read{
      path,
      {PEM_read_bio_PrivateKey(reader_of(text).get(), nullptr, no_password, nullptr),
       EVP_PKEY_free},
      next(),
      next()};
  const bool intact =
      read.key && read.certificate && read.authority &&
      X509_check_private_key(read.certificate.get(), read.key.get()) == 1 &&
      X509_verify(read.certificate.get(), X509_get0_pubkey(read.authority.get())) == 1;
  ERR_clear_error();
  if (!intact) {
    reject(path, " is damaged: it must hold a key, that key's certificate and its authority's; ",
           "copy it again");
  }
  if (role_of(read.certificate) != role) {
    reject(path, " holds ", role_possessive(role_of(read.certificate)), " credentials, where ",
           role_possessive(role), " are needed");
  }
  return read;
}

bool holds_credentials(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  const std::string start = read_some(file.get(), 100).value_or("");
  return contains(start, kFormat) && contains(start, "-----BEGIN");
}

std::string format_credentials(const Credentials& credentials) {
  const Bio out(BIO_new(BIO_s_mem()), BIO_free);
  if (PEM_write_bio_PrivateKey(out.get(), credentials.key.get(), nullptr, nullptr, 0, nullptr,
                               nullptr) != 1 ||
      PEM_write_bio_X509(out.get(), credentials.certificate.get()) != 1 ||
      PEM_write_bio_X509(out.get(), credentials.authority.get()) != 1) {
    fail(ErrorKind::system, "OpenSSL cannot write the credentials");
  }
  char* bytes = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(out.get(), &bytes));
  return cat(kFormat, ' ', kVersion, '\n', std::string_view(bytes, size));
}

void check_dates(const Credentials& credentials) {
  const std::string subject = cat("the certificate in ", credentials.path);
  if (has_expired(credentials.certificate)) {
    reject(subject, " expired on ", expiry_of(credentials.certificate), "; ", kHowToRenew);
  }
  const ASN1_TIME* start = X509_get0_notBefore(credentials.certificate.get());
  if (ASN1_TIME_cmp_time_t(start, std::time(nullptr)) > 0) {
    reject(subject, " is not valid until ", text_of(start), "; check this machine's clock");
  }
}

TlsContext tls_context_of(const Credentials& credentials) {
  TlsContext owner = make_tls_context();
  SSL_CTX* context = owner.get();
  if (SSL_CTX_use_certificate(context, credentials.certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(context, credentials.key.get()) != 1 ||
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), credentials.authority.get()) != 1) {
    reject("OpenSSL cannot use ", credentials.path);
  }
  // OpenSSL itself checks that the peer's certificate has the opposite purpose.
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  const std::string wanted = alpn_entry(kJobProtocol);
  SSL_CTX_set_alpn_protos(context, reinterpret_cast<const unsigned char*>(wanted.data()),
                          wanted.size());
  SSL_CTX_set_alpn_select_cb(context, choose_protocol, nullptr);
  return owner;
}

std::vector<std::string> names_of(const Certificate& certificate) {
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> alternatives(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate.get(), NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  std::vector<std::string> names;
  for (int i = 0; i < sk_GENERAL_NAME_num(alternatives.get()); ++i) {
    int type = 0;
    const void* value =
        GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(alternatives.get(), i), &type);
    if (type != GEN_DNS && type != GEN_IPADD) continue;
    const unsigned char* bytes = ASN1_STRING_get0_data(static_cast<const ASN1_STRING*>(value));
    const int size = ASN1_STRING_length(static_cast<const ASN1_STRING*>(value));
    char address[INET6_ADDRSTRLEN] = "";
    if (type == GEN_DNS) {
      names.emplace_back(bytes, bytes + size);
    } else if (size == 4 || size == 16) {
      names.emplace_back(
          ::inet_ntop(size == 4 ? AF_INET : AF_INET6, bytes, address, sizeof address));
    }
  }
  if (!names.empty()) return names;
  char common[256] = "";
  X509_NAME_get_text_by_NID(X509_get_subject_name(certificate.get()), NID_commonName, common,
                            sizeof common);
  return {common};
}

bool is_for_host(const Certificate& certificate, const std::string& name) {
  if (IpAddress::parse(name)) return X509_check_ip_asc(certificate.get(), name.c_str(), 0) == 1;
  return X509_check_host(certificate.get(), name.data(), name.size(),
                         X509_CHECK_FLAG_NEVER_CHECK_SUBJECT, nullptr) == 1;
}

std::string expiry_of(const Certificate& certificate) {
  return text_of(X509_get0_notAfter(certificate.get()));
}

std::time_t expiry_time_of(const Certificate& certificate) {
  std::tm utc{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &utc);
  return ::timegm(&utc);
}

bool has_expired(const Certificate& certificate) {
  return expires_before(certificate, std::time(nullptr));
}

bool expires_soon(const Certificate& certificate) {
  constexpr std::time_t kTwoWeeks = 14 * 24 * 3600;
  return expires_before(certificate, std::time(nullptr) + kTwoWeeks);
}

}  // namespace hvd
