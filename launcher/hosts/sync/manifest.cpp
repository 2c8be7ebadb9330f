#include "launcher/hosts/sync/manifest.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

#include "agent/sync/digest.h"
#include "common/error.h"
#include "common/io.h"
#include "common/strings.h"
#include "config/text/values.h"
#include "daemon/credentials.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr std::chrono::minutes kGitTimeout{30};

class Git {
 public:
  // A hook or an alias of git sets the first three for its own repository.
  explicit Git(Environment environment) : environment_(std::move(environment)) {
    for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"})
      environment_.erase(name);
    environment_["LC_ALL"] = "C";
    if (!find_program("git", environment_)) {
      fail(ErrorKind::system, "git reads .gitignore for it, and this machine has no git");
    }
  }
  Git(const Git&) = delete;
  ~Git() {
    std::error_code ignored;
    if (!scratch_.empty()) fs::remove_all(scratch_, ignored);
  }

  // Adds the files below root/prefix that git tracks or would offer to add.
  void list(const fs::path& root, const fs::path& prefix, std::set<std::string>& paths) {
    const fs::path directory = root / prefix;
    Words words{"ls-files", "-z", "--cached", "--others", "--exclude-standard"};
    if (!is_in_repository(directory)) {
      const fs::path repository = empty_repository();
      words.insert(words.begin(), {"--git-dir", repository, "--work-tree=."});
      std::ofstream(repository / "outer") << outer_rules(directory);
      words.push_back(cat("--exclude-from=", (repository / "outer").native()));
    }
    const Captured listed = require(directory, words);
    // git only warns of a directory that it cannot read, and its files would be missing.
    if (contains(listed.errors, "could not open directory")) {
      fail(ErrorKind::system, "git: ", last_lines(listed.errors));
    }
    for (std::string name : split(listed.output, '\0')) {
      if (name.ends_with('/')) name.pop_back();
      if (name.empty()) continue;
      const fs::path path = prefix / name;
      // The index may list files of a directory that has since become a symbolic link.
      if (is_ours(path) || obstacle_to(root, path)) continue;
      if (!fs::is_directory(fs::symlink_status(root / path))) {
        paths.insert(path);
      } else if (fs::exists(root / path / ".git")) {
        list(root, path, paths);
      }
    }
  }

 private:
  static bool is_ours(const fs::path& path) {
    return std::any_of(path.begin(), path.end(),
                       [](const fs::path& name) { return name.native().starts_with(kSyncPrefix); });
  }

  [[nodiscard]] Captured run(const fs::path& directory, Words words) const {
    words.insert(words.begin(), "git");
    return run_captured(
        {.arguments = std::move(words), .environment = environment_, .directory = directory},
        kGitTimeout);
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): some commands have no output.
  Captured require(const fs::path& directory, const Words& words) const {
    Captured result = run(directory, words);
    if (result.status.number() == 0) return result;
    fail(ErrorKind::system, "git ", result.status.text(), ": ", split(result.errors, '\n')[0]);
  }

  // A repository that ignores the whole directory would leave nothing to copy. Its rules for names
  // such as .env must still hold, so this returns those, without any for paths or for everything.
  static std::string outer_rules(const fs::path& directory) {
    std::string rules;
    for (fs::path parent = fs::canonical(directory); parent.has_relative_path();) {
      parent = parent.parent_path();
      std::string own;
      for (const std::string& line : split(text_if_readable(parent / ".gitignore"), '\n')) {
        const std::string_view rule = trim(line);
        const bool is_path = rule.find('/') < rule.size() - 1 && !rule.starts_with("**/");
        if (!is_path && rule.find_first_not_of("*/") != std::string::npos) own += line + '\n';
      }
      rules.insert(0, own);
      if (fs::exists(parent / ".git")) return rules;
    }
    return "";
  }

  // A repository that ignores the whole directory, as one for a home directory may, does not count.
  [[nodiscard]] bool is_in_repository(const fs::path& directory) const {
    if (fs::exists(directory / ".git")) return true;
    const Captured check = run(directory, {"check-ignore", "--quiet", "--no-index", "."});
    return check.status.number() != 0 && !contains(check.errors, "not a git repository");
  }

  std::string empty_repository() {
    if (!scratch_.empty()) return scratch_;
    std::string path = fs::absolute(fs::temp_directory_path()) / cat(kSyncPrefix, "-XXXXXX");
    if (::mkdtemp(path.data()) == nullptr) fail_errno("cannot make the directory ", path);
    scratch_ = path;
    require(scratch_, {"init", "--quiet", "--bare", "--template="});
    return scratch_;
  }

  Environment environment_;
  fs::path scratch_;
};

}  // namespace

void check_sync_source(const std::string& directory, const Environment& environment) {
  std::error_code error;
  const fs::path source = fs::canonical(directory, error);
  if (error || !fs::is_directory(source, error)) {
    reject("--sync copies the working directory, and this machine has no directory ", directory);
  }
  const fs::path home = fs::canonical(value_of(environment, "HOME"), error);
  if (source == "/" || (!error && (home / "").native().starts_with((source / "").native()))) {
    reject("--sync would copy all of ", directory, ", with the keys and tokens in your home ",
           "directory; start in the project's directory, or name that with --workdir");
  }
}

pb::SyncManifest make_manifest(const std::string& directory, const Environment& environment,
                               std::vector<std::string>& credentials) {
  const fs::path root = directory;
  std::set<std::string> paths;
  Git(environment).list(root, "", paths);
  pb::SyncManifest manifest;
  std::set<fs::path> parents{""};
  for (const std::string& path : paths) {
    // A file may have been deleted, and a socket or a FIFO has nothing to copy.
    const std::string digest = digest_of(root / path).value_or("");
    struct stat status{};
    if (digest.empty() || ::lstat((root / path).c_str(), &status) != 0) continue;
    if (holds_credentials(root / path)) {
      credentials.push_back(in_quotes(path));
      continue;
    }
    pb::SyncManifest::File& file = *manifest.add_files();
    file.set_path(path);
    file.set_digest(digest);
    file.set_mode(status.st_mode & ACCESSPERMS);
    if (S_ISREG(status.st_mode)) file.set_size(status.st_size);
    for (fs::path parent = path; parents.insert(parent = parent.parent_path()).second;) {
    }
  }
  for (const fs::path& parent : parents) {
    pb::SyncManifest::Directory& entry = *manifest.add_directories();
    entry.set_path(parent.native());
    entry.set_mode(static_cast<uint32_t>(fs::status(root / parent).permissions()));
  }
  return manifest;
}

}  // namespace hvd
