#include "agent/sync/digest.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "common/error.h"
#include "common/fd.h"
#include "common/strings.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> sha256_of_file(const fs::path& path) {
  // A FIFO that has just taken the file's place must not block.
  const Fd file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) fail_errno("cannot read ", in_quotes(path.native()));
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!hash || EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr) != 1) {
    fail(ErrorKind::system, "OpenSSL cannot compute SHA-256");
  }
  std::array<char, 64 << 10> buffer;
  while (const ssize_t size = ::read(file.get(), buffer.data(), buffer.size())) {
    if (size < 0 && errno != EINTR) fail_errno("cannot read ", in_quotes(path.native()));
    if (size > 0) EVP_DigestUpdate(hash.get(), buffer.data(), size);
  }
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  EVP_DigestFinal_ex(hash.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

}  // namespace

std::string sha256(std::string_view bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::optional<std::string> digest_of(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    fail_errno("cannot read ", in_quotes(path.native()));
  }
  if (S_ISLNK(status.st_mode)) return 'l' + sha256(fs::read_symlink(path).native());
  if (!S_ISREG(status.st_mode)) return "";
  const std::optional<std::string> hash = sha256_of_file(path);
  if (!hash) return std::nullopt;
  return ((status.st_mode & S_IXUSR) != 0 ? 'x' : 'f') + *hash;
}

std::optional<std::string> obstacle_to(const fs::path& root, const fs::path& path) {
  fs::path parent;
  for (const fs::path& name : path.parent_path()) {
    parent /= name;
    const fs::file_status status = fs::symlink_status(root / parent);
    if (!fs::exists(status)) break;
    if (!fs::is_directory(status)) return parent;
  }
  return std::nullopt;
}

}  // namespace hvd
