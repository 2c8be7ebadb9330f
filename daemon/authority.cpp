#include "daemon/authority.h"

#include <fcntl.h>
#include <openssl/ec.h>
#include <openssl/x509v3.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "common/address.h"
#include "common/io.h"
#include "common/random.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "daemon/credentials.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAuthorityFile = "authority-secret.pem";
constexpr int kAuthorityDays = 30 * 365;
// Certificates start a day early, for hosts whose clocks are behind.
constexpr int kBackdatedDays = 1;
constexpr size_t kMaxCommonNameBytes = 64;

void check(bool ok) {
  if (!ok) fail(ErrorKind::system, "OpenSSL cannot make a certificate");
}

// The curve is P-256, because every TLS library that a health check may use has it.
std::shared_ptr<EVP_PKEY> make_key() {
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> maker(
      EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr), EVP_PKEY_CTX_free);
  EVP_PKEY* key = nullptr;
  check(maker && EVP_PKEY_keygen_init(maker.get()) == 1 &&
        EVP_PKEY_CTX_set_ec_paramgen_curve_nid(maker.get(), NID_X9_62_prime256v1) == 1 &&
        EVP_PKEY_keygen(maker.get(), &key) == 1);
  return {key, EVP_PKEY_free};
}

std::vector<std::pair<int, std::string>> extensions_for(Role role, std::vector<std::string> names) {
  if (role == Role::authority) {
    return {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
            {NID_key_usage, "critical,keyCertSign"},
            {NID_subject_key_identifier, "hash"}};
  }
  std::vector<std::pair<int, std::string>> extensions{
      {NID_basic_constraints, "critical,CA:FALSE"},
      {NID_key_usage, "critical,digitalSignature"},
      {NID_ext_key_usage, role == Role::host ? "serverAuth" : "clientAuth"},
      {NID_authority_key_identifier, "keyid"}};
  for (std::string& name : names) name.insert(0, IpAddress::parse(name) ? "IP:" : "DNS:");
  if (role == Role::host) extensions.emplace_back(NID_subject_alt_name, join(names, ","));
  return extensions;
}

// Without an `issuer`, the certificate is self-signed.
Credentials make_credentials(Role role, const std::vector<std::string>& names, int days,
                             const Credentials* issuer) {
  Credentials made{.key = make_key(), .certificate = {X509_new(), X509_free}};
  const Credentials& signer = issuer != nullptr ? *issuer : made;
  made.authority = signer.certificate;
  X509* certificate = made.certificate.get();
  const std::string common = names[0].substr(0, kMaxCommonNameBytes);
  const uint64_t serial = std::stoull(random_hex(8), nullptr, 16);
  check(
      certificate != nullptr && X509_set_version(certificate, 2) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial) == 1 &&
      X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName, MBSTRING_UTF8,
                                 reinterpret_cast<const unsigned char*>(common.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(made.authority.get())) == 1 &&
      X509_time_adj_ex(X509_getm_notBefore(certificate), -kBackdatedDays, 0, nullptr) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, nullptr) != nullptr &&
      X509_set_pubkey(certificate, made.key.get()) == 1);
  const ASN1_TIME* last = X509_get0_notAfter(made.authority.get());
  if (ASN1_TIME_compare(X509_get0_notAfter(certificate), last) > 0) {
    check(X509_set1_notAfter(certificate, last) == 1);
  }
  X509V3_CTX context{};
  X509V3_set_ctx(&context, made.authority.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions_for(role, names)) {
    const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()), X509_EXTENSION_free);
    check(extension && X509_add_ext(certificate, extension.get(), -1) == 1);
  }
  check(X509_sign(certificate, signer.key.get(), EVP_sha256()) > 0);
  return made;
}

void make_private_directory(const fs::path& path) {
  std::error_code reported_below;
  fs::create_directories(path.parent_path(), reported_below);
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST)
    fail_errno("cannot make ", path.native());
}

// A crash or a full disk leaves the old file or the new one, never a part.
void store(const fs::path& path, const Credentials& credentials) {
  make_private_directory(path.parent_path());
  const std::string temporary = cat(path.native(), '.', random_hex(4));
  const Fd file = open_file(temporary, O_WRONLY | O_CREAT | O_EXCL, 0600);
  if (write_all(file.get(), format_credentials(credentials)) && ::fsync(file.get()) == 0 &&
      ::rename(temporary.c_str(), path.c_str()) == 0) {
    return;
  }
  const std::string cause = errno_text(errno);
  ::unlink(temporary.c_str());
  fail(ErrorKind::system, "cannot write ", path.native(), ": ", cause);
}

class AuthorityDirectory {
 public:
  explicit AuthorityDirectory(const CredentialsRequest& request)
      : request_(request), root_(resolve_path(request.directory)) {
    if (!root_.has_filename()) root_ = root_.parent_path();
    make_private_directory(root_);
    // Two commands at once must not each make an authority.
    lock_ = open_file(root_, O_RDONLY | O_DIRECTORY);
    ::flock(lock_.get(), LOCK_EX);
    if (!has_authority(root_)) make_authority();
    authority_ = read_credentials(root_ / kAuthorityFile, Role::authority);
  }

  void issue(Role role, const std::string& name) {
    const fs::path path = folder(role) / (name + ".pem");
    std::vector<std::string> names{name};
    if (role == Role::host) std::ranges::copy(request_.aliases, std::back_inserter(names));
    const bool exists = fs::exists(path);
    if (exists && !request_.renew) {
      if (names.size() > 1) reject(path.native(), " exists; add --renew to change its names");
      actions_[path] = "kept";
      return;
    }
    if (exists && role == Role::host && names.size() == 1) {
      names = names_of(read_credentials(path, role).certificate);
    }
    if (has_expired(authority_.certificate)) {
      reject("the authority expired on ", expiry_of(authority_.certificate),
             "; make a new one in another directory");
    }
    store(path, make_credentials(role, names, request_.days, &authority_));
    actions_[path] = exists ? "renewed" : "new";
  }

  std::string table() {
    std::vector<std::vector<std::string>> rows{{"FILE", "FOR", "EXPIRES", ""}};
    rows.push_back(row(root_ / kAuthorityFile, Role::authority));
    for (const Role role : {Role::host, Role::user}) {
      std::set<fs::path> files;
      std::error_code none;
      for (const auto& entry : fs::directory_iterator(folder(role), none)) {
        if (entry.path().extension() == ".pem") files.insert(entry.path());
      }
      for (const fs::path& path : files) rows.push_back(row(path, role));
    }
    return format_table(rows);
  }

 private:
  [[nodiscard]] fs::path folder(Role role) const {
    return root_ / (role == Role::host ? "hosts" : "users");
  }

  void make_authority() {
    if (fs::exists(folder(Role::host)) || fs::exists(folder(Role::user))) {
      reject(request_.directory, " has credentials but no ", kAuthorityFile,
             ", and a new authority would not work with them; put that file back, or start again "
             "in another directory");
    }
    const std::string name = "hvdrun authority " + random_hex(4);
    store(root_ / kAuthorityFile,
          make_credentials(Role::authority, {name}, kAuthorityDays, nullptr));
    actions_[root_ / kAuthorityFile] = "new";
  }

  std::vector<std::string> row(const fs::path& path, Role role) {
    const std::string shown = fs::path(request_.directory) / path.lexically_relative(root_);
    try {
      const Credentials found = read_credentials(path, role);
      const bool ours = X509_cmp(found.authority.get(), authority_.certificate.get()) == 0;
      const std::string note = !ours                            ? "of another authority"
                               : has_expired(found.certificate) ? "expired"
                                                                : actions_[path];
      return {shown, join(names_of(found.certificate)), expiry_of(found.certificate), note};
    } catch (const Error& error) {
      return {shown, "-", "-", error.what()};
    }
  }

  const CredentialsRequest& request_;
  fs::path root_;
  Fd lock_;
  Credentials authority_;
  std::map<fs::path, std::string> actions_;
};

}  // namespace

bool has_authority(const std::string& directory) {
  return fs::exists(fs::symlink_status(fs::path(resolve_path(directory)) / kAuthorityFile));
}

std::string issue_credentials(const CredentialsRequest& request) {
  for (const std::string& user : request.users) {
    if (user.size() <= kMaxCommonNameBytes) continue;
    reject("a user's name has at most ", kMaxCommonNameBytes, " characters: ", in_quotes(user));
  }
  AuthorityDirectory directory(request);
  for (const std::string& host : request.hosts) directory.issue(Role::host, host);
  for (const std::string& user : request.users) directory.issue(Role::user, user);
  return directory.table();
}

}  // namespace hvd
