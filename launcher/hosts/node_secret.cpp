#include "launcher/hosts/node_secret.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <filesystem>

#include "common/error.h"
#include "common/io.h"
#include "common/process.h"
#include "common/random.h"
#include "common/strings.h"
#include "config/text/text_file.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

// Docker mounts a secret as this file, and Kubernetes as a folder with a file for each key.
constexpr const char* kMountedSecrets[] = {"/run/secrets/hvdrun/secret", "/run/secrets/hvdrun"};
constexpr size_t kMinSecretBytes = 16;

// The values of statfs(2)'s f_type for NFS, Lustre, GPFS, CephFS, BeeGFS, PanFS, WekaFS, AFS, GFS2
// and OCFS2. SMB and FUSE are left out, because they may keep no file from other users.
constexpr uint32_t kNetworkFileSystems[] = {0x6969,     0x0bd00bd0, 0x47504653, 0x00c36400,
                                            0x19830326, 0xaad7aaea, 0x18031977, 0x5346414f,
                                            0x01161970, 0x7461636f};

bool is_on_network(const fs::path& path) {
  struct statfs info{};
  return ::statfs(path.c_str(), &info) == 0 &&
         std::ranges::count(kNetworkFileSystems, static_cast<uint32_t>(info.f_type)) > 0;
}

// Nodes may do this at the same time. A link appears whole, and fails if another node has made it.
void make_secret(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::string draft = cat(path.native(), '.', random_hex(8));
  const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return;  // A home directory that is read-only holds no secret.
  if (write_all(file.get(), random_hex(32) + '\n') && ::fsync(file.get()) == 0) {
    fs::create_hard_link(draft, path, ignored);
  }
  fs::remove(draft, ignored);
}

std::string find_path() {
  std::error_code unknown;
  for (const char* path : kMountedSecrets) {
    if (!fs::exists(path, unknown)) continue;
    if (!fs::is_directory(path, unknown)) return path;
    fail(ErrorKind::invalid_argument, path, " is mounted, but has no file named 'secret'");
  }
  const std::string home = value_of(current_environment(), "HOME");
  if (home.empty()) return "";
  const fs::path path = fs::path(home) / ".config/hvdrun/secret";
  if (!fs::exists(path, unknown) && is_on_network(home)) make_secret(path);
  struct stat info{};
  if (::stat(path.c_str(), &info) != 0) return "";
  if ((info.st_mode & 077) != 0) {
    fail(ErrorKind::invalid_argument, "other users can read the nodes' secret; run chmod 600 ",
         shell_quote(path.native()));
  }
  return path;
}

TlsContext context_for(std::string_view secret) {
  std::string key(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(),
         reinterpret_cast<unsigned char*>(key.data()));
  return make_psk_context(key);
}

}  // namespace

NodeSecret find_node_secret(const std::string& file) {
  const std::string path = file.empty() ? find_path() : file;
  if (path.empty()) return {"", context_for("")};
  // Bytes that are not text would all read alike.
  const std::string text = read_text_file(path);
  if (trim(text).size() < kMinSecretBytes || contains(text, "\uFFFD")) {
    fail(ErrorKind::invalid_argument, "the secret in ", path, " is not text of at least ",
         kMinSecretBytes, " bytes; make one with `openssl rand -hex 32`");
  }
  return {path, context_for(trim(text))};
}

}  // namespace hvd
