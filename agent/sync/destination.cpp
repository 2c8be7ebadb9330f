#include "agent/sync/destination.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "agent/problems.h"
#include "agent/sync/digest.h"
#include "common/error.h"
#include "common/io.h"
#include "common/process.h"
#include "common/random.h"
#include "common/strings.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

// The end of the launcher ends tar's input, so this limit only has to be out of the way.
constexpr std::chrono::hours kUnpackTimeout{24 * 365};

void check_path(const std::string& path) {
  const auto is_odd = [](const std::string& name) {
    return name.empty() || name == "." || name == ".." || name.starts_with(kSyncPrefix) ||
           name.find('\0') != std::string::npos;
  };
  if (std::ranges::any_of(split(path, '/'), is_odd)) {
    fail(ErrorKind::system, "the launcher has sent the path ", in_quotes(path));
  }
}

// A hash spares the ledger any quoting of names.
std::string ledger_entry(const std::string& path, const std::string& digest) {
  return to_hex(sha256(cat(path, '\0', digest)));
}

// Returns 0 or an errno. NFS has no RENAME_NOREPLACE.
int rename_file(const fs::path& from, const fs::path& to, bool replaces) {
  const unsigned flags = replaces ? 0 : RENAME_NOREPLACE;
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags) == 0) return 0;
  if (errno != EINVAL && errno != ENOSYS) return errno;
  if (!replaces && fs::exists(fs::symlink_status(to))) return EEXIST;
  return ::rename(from.c_str(), to.c_str()) == 0 ? 0 : errno;
}

// The same, also into a directory that another file system is mounted on.
int move_file(const fs::path& from, const fs::path& to, bool replaces) {
  if (const int error = rename_file(from, to, replaces); error != EXDEV) return error;
  const fs::path near = to.parent_path() / cat(kSyncPrefix, '-', random_hex(8));
  std::error_code failure;
  fs::copy(from, near, fs::copy_options::copy_symlinks, failure);
  const int error = failure ? failure.value() : rename_file(near, to, replaces);
  fs::remove(near, failure);
  return error;
}

}  // namespace

SyncDestination::SyncDestination(fs::path root, pb::SyncManifest manifest, bool keeps_changes)
    : root_(std::move(root)),
      own_(root_ / kSyncPrefix),
      manifest_(std::move(manifest)),
      keeps_changes_(keeps_changes) {}

std::vector<uint32_t> SyncDestination::compare(pb::Prepared& report) {
  for (const auto& directory : manifest_.directories()) modes_[directory.path()] = directory.mode();
  if (obstacle_to(root_, fs::path(kSyncPrefix) / "ledger")) {
    fail(ErrorKind::system, own_.native(), " is not a directory");
  }
  read_ledger();
  for (int index = 0; index < manifest_.files_size(); ++index) {
    const File& file = manifest_.files(index);
    check_path(file.path());
    const State state = state_of(file.path(), file.digest());
    if (state == State::missing || state == State::outdated) wanted_.push_back(index);
  }
  const bool is_refused = !conflicts_.empty() && !keeps_changes_;
  report_conflicts(report);
  if (is_refused) return {};
  make_directory("");
  for (const File& file : manifest_.files()) restrict_copy(file);
  return wanted_;
}

SyncDestination::State SyncDestination::state_of(const std::string& path,
                                                 const std::string& digest) {
  const std::optional<std::string> present = digest_of(root_ / path);
  if (present == digest) return State::same;
  if (const auto obstacle = obstacle_to(root_, path)) {
    const bool is_link = fs::is_symlink(root_ / *obstacle);
    conflicts_.insert(
        cat(in_quotes(*obstacle), is_link ? " (a symbolic link)" : " (no directory)"));
    return State::foreign;
  }
  if (!present) return State::missing;
  if (ledger_.contains(ledger_entry(path, *present))) return State::outdated;
  conflicts_.insert(in_quotes(path));
  return State::foreign;
}

// A file that has become private at the launcher must not stay open to others here.
void SyncDestination::restrict_copy(const File& file) const {
  const fs::path path = root_ / file.path();
  const auto withdrawn = static_cast<fs::perms>(~file.mode() & (S_IRWXG | S_IRWXO));
  const fs::file_status status = fs::symlink_status(path);
  if (!fs::is_regular_file(status) || (status.permissions() & withdrawn) == fs::perms::none) return;
  if (obstacle_to(root_, file.path())) return;
  if (!ledger_.contains(ledger_entry(file.path(), digest_of(path).value_or("")))) return;
  std::error_code ignored;  // Some file systems have no permissions.
  fs::permissions(path, withdrawn, fs::perm_options::remove, ignored);
}

void SyncDestination::report_conflicts(pb::Prepared& report) {
  if (conflicts_.empty()) return;
  const std::string names = some_of({conflicts_.begin(), conflicts_.end()});
  conflicts_.clear();
  if (keeps_changes_) {
    return add_problem(report, Severity::warning,
                       "--sync keeps what has changed there since the job began: " + names, "");
  }
  add_problem(report, Severity::cannot_start,
              cat("--sync would overwrite what it has not put in ", root_.native(), ": ", names),
              "move that away there, or name it in .gitignore");
}

// A directory that is private at the launcher is private here too.
void SyncDestination::make_directory(const fs::path& path) const {
  const fs::path whole = path.empty() ? root_ : root_ / path;
  if (fs::is_directory(whole)) return;
  std::error_code ignored;  // The directory itself then fails with the same cause.
  path.empty() ? void(fs::create_directories(root_.parent_path(), ignored))
               : make_directory(path.parent_path());
  const auto known = modes_.find(path);
  const mode_t mode = known == modes_.end() ? 0777 : (known->second & 0777) | S_IRWXU;
  if (::mkdir(whole.c_str(), mode) == 0) return;
  const int error = ignored ? ignored.value() : errno;
  if (fs::is_directory(whole)) return;
  fail(ErrorKind::system, "cannot make the directory ", whole.native(), ": ", errno_text(error));
}

void SyncDestination::read_ledger() {
  const Fd file(::open((own_ / "ledger").c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (!file) return;
  for (std::string& entry : split_words(read_up_to(file.get(), SIZE_MAX))) {
    ledger_.insert(std::move(entry));
  }
}

// The line end at the start parts these entries from one that a full disk has cut short.
void SyncDestination::add_to_ledger(const std::string& lines) const {
  const Fd file = open_file(own_ / "ledger", O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW);
  if (!write_all(file.get(), '\n' + lines)) fail_errno("cannot write in ", own_.native());
}

void SyncDestination::unpack(int archive) {
  make_directory(kSyncPrefix);
  const Fd ignore(
      ::open((own_ / ".gitignore").c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (ignore) write_all(ignore.get(), "*\n");
  std::string staging = own_ / "incoming-XXXXXX";
  if (::mkdtemp(staging.data()) == nullptr) fail_errno("cannot write in ", own_.native());
  staging_ = staging;
  Environment environment = current_environment();
  environment.erase("TAR_OPTIONS");
  if (!find_program("tar", environment)) fail(ErrorKind::system, "tar is not installed there");
  // BusyBox has these options too. The files get this user as their owner, and the present time.
  const Captured tar = run_captured({.arguments = {"tar", "-x", "-o", "-m", "-f", "-"},
                                     .environment = environment,
                                     .directory = staging_,
                                     .input = archive},
                                    kUnpackTimeout);
  if (tar.status.number() == 0) return;
  fail(ErrorKind::system, "tar ", tar.status.text(), ": ", split(tar.errors, '\n')[0]);
}

void SyncDestination::install(pb::Prepared& report) {
  std::map<std::string, std::string> digests;
  std::vector<std::string> changed;
  std::string entries;
  for (const uint32_t index : wanted_) {
    const File& file = manifest_.files(static_cast<int>(index));
    const std::string digest = digest_of(staging_ / file.path()).value_or("");
    if (digest != file.digest()) changed.push_back(in_quotes(file.path()));
    if (digest.empty()) continue;
    digests[file.path()] = digest;
    entries += ledger_entry(file.path(), digest) + '\n';
  }
  // The ledger comes first, so that a copy which is cut short leaves no file that looks foreign.
  add_to_ledger(entries);
  for (const auto& [path, digest] : digests) install_file(path, digest);
  report_conflicts(report);
  if (changed.empty()) return;
  add_problem(report, Severity::warning, some_of(changed) + " changed while --sync was copying",
              "name output in .gitignore");
}

// The file is looked at again, because the copy may have taken long, or another host may share it.
void SyncDestination::install_file(const std::string& path, const std::string& digest) {
  for (bool is_last_try = false;; is_last_try = true) {
    const State state = state_of(path, digest);
    if (state == State::foreign && !is_last_try) {
      conflicts_.erase(in_quotes(path));
      read_ledger();
      continue;
    }
    if (state == State::same || state == State::foreign) return;
    make_directory(fs::path(path).parent_path());
    const int error = move_file(staging_ / path, root_ / path, state == State::outdated);
    if (error == 0) return;
    if (error == EEXIST && !is_last_try) continue;
    fail(ErrorKind::system, "cannot write ", in_quotes(path), ": ", errno_text(error));
  }
}

void SyncDestination::clean_up() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

}  // namespace hvd
