// Each rank writes a file. Rank 0 collects them, and links the collection under one name for each
// rank. Whoever reads a file removes it, so a job that forms leaves nothing behind.
#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>
#include <thread>

#include "common/io.h"
#include "common/wire.h"
#include "runtime/base/settings.h"
#include "runtime/bootstrap/bootstrap.h"

namespace hvd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVariable = "HVDRUN_RENDEZVOUS_DIR";

// The directory must be private, because the job's secret passes through it.
fs::path private_directory() {
  fs::path path = environment_text(kVariable);
  if (path.empty()) path = fs::path(environment_text("HOME")) / ".cache/hvdrun/rendezvous";
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  struct stat status{};
  if ((::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) || ::stat(path.c_str(), &status) != 0) {
    fail_errno("cannot make the directory ", path.native(), " (", kVariable, " chooses another)");
  }
  if (status.st_uid != ::geteuid() || (status.st_mode & 077) != 0) {
    fail(ErrorKind::invalid_argument, path.native(), " must be yours alone (chmod 700), or ",
         kVariable, " must name a directory that is");
  }
  return path;
}

class SharedDirectory {
 public:
  SharedDirectory(fs::path directory, std::string prefix)
      : directory_(std::move(directory)), prefix_(std::move(prefix)) {}

  // The file is written under a name that nobody waits for, so that a reader never sees a part.
  void deliver(const std::string& bytes, int sender, const std::set<std::string>& names) const {
    const fs::path draft = path_of(cat("draft", sender));
    write_private_file(draft, bytes);
    for (const std::string& name : names) {
      fs::remove(path_of(name));
      std::error_code no_links;
      fs::create_hard_link(draft, path_of(name), no_links);
      if (no_links) {
        fs::rename(draft, path_of(name));
        write_private_file(draft, bytes);
      }
    }
    fs::remove(draft);
  }

  // Lists the directory instead of trying the names: NFS remembers a failed look-up for a minute.
  void await(std::set<std::string> names, const CancelCheck& check_cancel) const {
    for (std::chrono::milliseconds pause{1};; pause = std::min(2 * pause, kCancelCheckInterval)) {
      for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
        const std::string name = entry.path().filename();
        if (name.starts_with(prefix_)) names.erase(name.substr(prefix_.size()));
      }
      if (names.empty()) return;
      std::this_thread::sleep_for(pause);
      try {
        check_cancel();
      } catch (const Error& error) {
        fail(error.kind(), error.what(), ". Waited for ", path_of(*names.begin()).native(),
             "; all hosts must share that directory, which ", kVariable, " chooses");
      }
    }
  }

  [[nodiscard]] std::string take(const std::string& name) const {
    std::string bytes =
        read_up_to(open_file(path_of(name), O_RDONLY).get(), frames::kMaxFrameBytes);
    fs::remove(path_of(name));
    return bytes;
  }

 private:
  [[nodiscard]] fs::path path_of(const std::string& name) const {
    return directory_ / (prefix_ + name);
  }

  static void write_private_file(const fs::path& path, const std::string& bytes) {
    Fd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    // NFS reports a full disk on closing.
    if (!write_all(file.get(), bytes) || ::close(file.release()) != 0) {
      fail_errno("cannot write ", path.native());
    }
  }

  fs::path directory_;
  std::string prefix_;
};

std::vector<std::string> exchange(const SharedDirectory& shared, int rank, int size,
                                  const std::string& mine, const CancelCheck& check_cancel) {
  const auto from = [](int other) { return cat("from-rank-", other); };
  const auto to = [](int other) { return cat("to-rank-", other); };
  std::string collection;
  if (rank == 0) {
    std::set<std::string> senders, receivers;
    for (int other = 1; other < size; ++other) {
      senders.insert(from(other));
      receivers.insert(to(other));
    }
    shared.await(senders, check_cancel);
    WireWriter(collection).bytes(mine);
    for (int other = 1; other < size; ++other)
      WireWriter(collection).bytes(shared.take(from(other)));
    shared.deliver(collection, rank, receivers);
  } else {
    shared.deliver(mine, rank, {from(rank)});
    shared.await({to(rank)}, check_cancel);
    collection = shared.take(to(rank));
  }
  std::vector<std::string> all;
  for (WireReader in(collection); !in.done();) all.emplace_back(in.bytes());
  return all;
}

}  // namespace

BootstrapAllgather slurm_directory_allgather() {
  const int rank = required_number("SLURM_PROCID");
  const int size = required_number("SLURM_STEP_NUM_TASKS");
  // Job numbers are used again, by other clusters and by a job that is requeued.
  const std::string step =
      cat(to_hex(environment_text("SLURM_CLUSTER_NAME")), '-', required_number("SLURM_JOB_ID"), '.',
          required_number("SLURM_STEP_ID"), '-', to_hex(environment_text("SLURM_RESTART_COUNT")),
          '-', to_hex(environment_text("SLURM_STEP_LAUNCHER_PORT")));
  return {"srun", rank, size, [=](const std::string& mine, const CancelCheck& check_cancel) {
            static uint64_t rounds = 0;
            const SharedDirectory shared(private_directory(), cat(step, '-', rounds++, '-'));
            return exchange(shared, rank, size, mine, check_cancel);
          }};
}

}  // namespace hvd
