#include "launcher/hosts/sync/sender.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "agent/sync/digest.h"
#include "common/error.h"
#include "common/io.h"
#include "common/random.h"
#include "common/strings.h"
#include "launcher/hosts/sync/manifest.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

// More archives at once would only divide the launcher's network among them.
constexpr size_t kMaxArchives = 16;
constexpr size_t kChunkBytes = 64 << 10;
constexpr int kMaxChunksUnderWay = 32;
constexpr std::chrono::minutes kListingLifetime{1};
constexpr uint64_t kTarBlockBytes = 512;

}  // namespace

// An empty file with a new name. Neither inode numbers nor times could tell a shared directory from
// one on a clone of the launcher's disk. Without the right to write, contents are compared instead.
class SyncSender::Marker {
 public:
  explicit Marker(const std::string& directory)
      : name(cat(kSyncPrefix, '-', random_hex(8))), path_(cat(directory, '/', name)) {
    const Fd file(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
  Marker(const Marker&) = delete;
  ~Marker() { ::unlink(path_.c_str()); }

  const std::string name;

 private:
  std::string path_;
};

SyncSender::SyncSender(EventLoop& loop, std::string directory, Handlers handlers)
    : loop_(loop),
      directory_(std::move(directory)),
      handlers_(std::move(handlers)),
      progress_(loop, handlers_.may_draw),
      scope_(loop) {}

std::string SyncSender::begin(int host, const std::string& name) {
  std::shared_ptr<Marker> marker = marker_.lock();
  if (!marker) marker_ = marker = std::make_shared<Marker>(directory_);
  transfers_[host] = {.name = name, .marker = marker};
  return marker->name;
}

void SyncSender::on_event(int host, const pb::SyncEvent& event) {
  Transfer& transfer = transfers_.at(host);
  transfer.marker.reset();
  if (event.has_finished()) {
    if (transfer.stage == Stage::looking) log_progress(transfer.name + " shares the directory");
    if (transfer.stage == Stage::sent && event.finished()) {
      progress_.note_copied(transfer.name, static_cast<int>(transfer.files.size()),
                            transfer.file_bytes);
    }
    return cancel(host);
  }
  if (event.has_wants_manifest() && transfer.stage == Stage::looking) {
    transfer.stage = Stage::listing;
    return send_manifests();
  }
  if (event.has_wanted() && transfer.stage == Stage::comparing) {
    return on_wanted(host, event.wanted());
  }
  if (event.has_took_chunk() && transfer.stage == Stage::sending) {
    --transfer.chunks_under_way;
    pump(host);
  }
}

void SyncSender::cancel(int host) {
  const auto found = transfers_.find(host);
  if (found == transfers_.end()) return;
  progress_.advance(found->second.unsent_bytes);
  transfers_.erase(found);
  if (transfers_.empty()) return progress_.finish();
  scope_.post([this] { start_archives(); });
}

void SyncSender::send_manifests() {
  const std::shared_ptr<const Listing> listing = listing_.lock();
  if (listing && std::chrono::steady_clock::now() < listing->made + kListingLifetime) {
    return on_listed(listing);
  }
  if (std::exchange(is_listing_, true)) return;
  scope_.in_background(
      [directory = directory_, environment = current_environment()] {
        const auto made = std::make_shared<Listing>();
        try {
          pb::Command command;
          *command.mutable_sync()->mutable_manifest() = made->manifest =
              make_manifest(directory, environment, made->credentials);
          made->command = share_command(command);
        } catch (const std::exception& error) {
          made->error = error.what();
        }
        made->made = std::chrono::steady_clock::now();
        return made;
      },
      [this](const std::shared_ptr<const Listing>& made) {
        is_listing_ = false;
        listing_ = made;
        if (made->error.empty() && made->manifest.files().empty()) {
          log_warning(cat("--sync finds nothing in ", directory_, " that git does not ignore"));
        }
        if (!made->credentials.empty()) {
          log_warning("--sync does not copy credentials: " + some_of(made->credentials));
        }
        on_listed(made);
      });
}

void SyncSender::on_listed(const std::shared_ptr<const Listing>& listing) {
  for (const int host : hosts_in(Stage::listing)) {
    if (!is_active(host)) continue;
    if (!listing->error.empty()) {
      fail(host, listing->error);
      continue;
    }
    Transfer& transfer = transfers_.at(host);
    transfer.stage = Stage::comparing;
    transfer.listing = listing;
    handlers_.send(host, {}, listing->command);
  }
}

void SyncSender::on_wanted(int host, const pb::SyncEvent::Wanted& wanted) {
  Transfer& transfer = transfers_.at(host);
  const auto& all = transfer.listing->manifest.files();
  const auto is_unknown = [&](int64_t index) { return index >= all.size(); };
  if (wanted.files().empty() || std::ranges::any_of(wanted.files(), is_unknown)) {
    return fail(host, "its agent asks for other files than there are");
  }
  transfer.files.assign(wanted.files().begin(), wanted.files().end());
  for (const uint32_t index : transfer.files) {
    const uint64_t size = all[static_cast<int>(index)].size();
    transfer.file_bytes += size;
    transfer.unsent_bytes += (size + 2 * kTarBlockBytes - 1) / kTarBlockBytes * kTarBlockBytes;
  }
  transfer.stage = Stage::queued;
  progress_.add(transfer.unsent_bytes);
  start_archives();
}

void SyncSender::start_archives() {
  size_t running = hosts_in(Stage::sending).size();
  for (const int host : hosts_in(Stage::queued)) {
    if (running++ >= kMaxArchives) return;
    try {
      if (is_active(host)) start_archive(host);
    } catch (const Error& error) {
      fail(host, error.what());
    }
  }
}

void SyncSender::start_archive(int host) {
  Transfer& transfer = transfers_.at(host);
  std::string names;
  for (const uint32_t index : transfer.files) {
    names += cat("./", transfer.listing->manifest.files(static_cast<int>(index)).path(), '\0');
  }
  const Fd list = private_memory_file("hvdrun-sync");
  if (!write_all(list.get(), names)) fail_errno("cannot store the list of files");
  ::lseek(list.get(), 0, SEEK_SET);
  auto [ours, theirs] = make_pipe();
  ProcessSpec tar{.arguments = {"tar", "--create", "--file=-", "--format=gnu", "--numeric-owner",
                                "--mode=a-s", "--hard-dereference", "--no-recursion", "--null",
                                "--no-unquote", "--ignore-failed-read", "--files-from=-"},
                  .environment = current_environment(),
                  .directory = directory_,
                  .input = list.get(),
                  .output = theirs.get(),
                  .signal_when_orphaned = SIGKILL};
  tar.environment.erase("TAR_OPTIONS");
  transfer.tar = std::make_unique<ChildProcess>(
      loop_, tar, std::bind_front(&SyncSender::on_tar_exit, this, host), SIGKILL);
  transfer.archive = Watched(loop_, std::move(ours));
  transfer.stage = Stage::sending;
  pump(host);
}

// GNU tar exits with 1 if a file has changed meanwhile. The agent warns of that, and of one gone.
void SyncSender::on_tar_exit(int host, ExitStatus status) {
  const std::string said = split(transfers_.at(host).tar->errors(), '\n')[0];
  const bool has_failed = status.number() > 1;
  has_failed ? fail(host, cat("GNU tar ", status.text(), " on this machine: ", said)) : pump(host);
}

void SyncSender::pump(int host) {
  Transfer& transfer = transfers_.at(host);
  while (transfer.archive && !transfer.is_reading &&
         transfer.chunks_under_way < kMaxChunksUnderWay) {
    std::optional<std::string> bytes = read_some(transfer.archive.get(), kChunkBytes);
    if (!bytes) {
      transfer.is_reading = true;
      return transfer.archive.when_readable([this, host] {
        transfers_.at(host).is_reading = false;
        pump(host);
      });
    }
    if (bytes->empty()) {
      transfer.archive.close();
      break;
    }
    const uint64_t counted = std::min<uint64_t>(bytes->size(), transfer.unsent_bytes);
    transfer.unsent_bytes -= counted;
    progress_.advance(counted);
    ++transfer.chunks_under_way;
    send_chunk(host, std::move(*bytes));
  }
  if (transfer.archive || transfer.tar->running()) return;
  transfer.stage = Stage::sent;
  send_chunk(host, "");
  scope_.post([this] { start_archives(); });
}

void SyncSender::send_chunk(int host, std::string bytes) const {
  pb::Command command;
  command.mutable_sync()->set_archive(std::move(bytes));
  handlers_.send(host, command, nullptr);
}

void SyncSender::fail(int host, const std::string& why) const {
  handlers_.fail(host, {"--sync: " + why});
}

std::vector<int> SyncSender::hosts_in(Stage stage) const {
  std::vector<int> hosts;
  for (const auto& [host, transfer] : transfers_) {
    if (transfer.stage == stage) hosts.push_back(host);
  }
  return hosts;
}

}  // namespace hvd
