#include "launcher/archive.h"

#include <fcntl.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>

#include "common/error.h"
#include "common/io.h"
#include "launcher/store.h"

namespace hvd {
namespace {

constexpr size_t kMostWaitingBytes = size_t{4} << 20;
// Less output than this cannot take the store far over its limit.
constexpr size_t kNegligibleBytes = size_t{1} << 20;

constexpr size_t kBlockBytes = 4096;

// The job's files. Only the writer's thread touches them.
class Folder {
 public:
  Folder(std::string id, size_t piece_bytes) : id_(std::move(id)), piece_bytes_(piece_bytes) {}

  void save(const std::string& record) {
    record_bytes_ = record.size();
    if (!path_.empty()) {
      if (has_reserve_) ::unlink(reserve_path().c_str());
      replace_record(record);
      if (has_reserve_) reserve_room();
      return;
    }
    std::vector<std::string> reasons;
    for (const std::string& directory : store_directories()) {
      try {
        path_ = make_job_folder(directory, id_);
        replace_record(record);
        directory_ = directory;
        return prune_store(directory_, false);
      } catch (const Error& error) {
        reasons.emplace_back(error.what());
        ::rmdir(std::exchange(path_, "").c_str());
      }
    }
    fail(ErrorKind::system, join(reasons, "; "));
  }

  void append(const std::string& lines) {
    if (path_.empty()) return;
    if (!output_ || written_ >= piece_bytes_) begin_piece();
    if (!has_reserve_ && written_ + lines.size() > kBlockBytes) reserve_room();
    if (!write_all(output_.get(), lines)) fail_errno("cannot write ", output_path(path_, piece_));
    const bool was_negligible = written_ < kNegligibleBytes;
    written_ += lines.size();
    if (was_negligible && written_ >= kNegligibleBytes) prune_store(directory_, true);
  }

 private:
  [[nodiscard]] std::string reserve_path() const { return record_path(path_) + ".reserve"; }

  // For the next record, so that output that fills the disk cannot keep the job's end out of it.
  void reserve_room() {
    has_reserve_ = true;
    const Fd file(::open(reserve_path().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (file) write_all(file.get(), std::string(record_bytes_ + 2 * kBlockBytes, ' '));
  }

  // By renaming, so that no reader sees half of one.
  void replace_record(const std::string& record) {
    const std::string path = record_path(path_);
    const std::string draft = path + ".new";
    Fd file = open_file(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    // NFS reports a full disk only on close.
    if (write_all(file.get(), record) && ::close(file.release()) == 0 &&
        std::rename(draft.c_str(), path.c_str()) == 0) {
      return;
    }
    const int error = errno;
    ::unlink(draft.c_str());
    fail(ErrorKind::system, "cannot write ", path, ": ", errno_text(error));
  }

  void begin_piece() {
    output_ = open_file(output_path(path_, piece_ + 1), O_WRONLY | O_CREAT | O_APPEND, 0600);
    written_ = 0;
    if (++piece_ > 2) ::unlink(output_path(path_, piece_ - 2).c_str());
  }

  std::string id_;
  size_t piece_bytes_;
  std::string directory_;
  std::string path_;
  Fd output_;
  int piece_ = -1;
  size_t written_ = 0;
  size_t record_bytes_ = 0;
  bool has_reserve_ = false;
};

struct Batch {
  std::string record;
  std::string lines;
  std::vector<Callback> done;

  [[nodiscard]] bool empty() const { return record.empty() && lines.empty() && done.empty(); }
};

}  // namespace

class Archive::Writer {
 public:
  Writer(EventLoop& loop, Folder folder) : loop_(loop), folder_(std::move(folder)) {}

  [[noreturn]] void run() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [this] { return !waiting.empty(); });
      Batch batch = std::exchange(waiting, {});
      busy = true;
      lock.unlock();
      // The first record makes the folder, and the last says that all the output is there.
      const bool is_first = !batch.record.empty() && !std::exchange(begun_, true);
      if (is_first) guard([&] { folder_.save(batch.record); });
      if (!batch.lines.empty()) guard([&] { folder_.append(batch.lines); });
      if (!is_first && !batch.record.empty()) guard([&] { folder_.save(batch.record); });
      for (Callback& done : batch.done) loop_.post(std::move(done));
      lock.lock();
      busy = false;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  Batch waiting;
  bool busy = false;
  bool dropping = false;
  std::string problem;
  Callback on_problem;

 private:
  template <typename Step>
  void guard(const Step& step) {
    try {
      step();
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex);
      if (!problem.empty()) return;
      problem = error.what();
      if (on_problem) loop_.post(on_problem);
    }
  }

  EventLoop& loop_;
  Folder folder_;
  bool begun_ = false;
};

Archive::Archive(EventLoop& loop, std::string id, size_t piece_bytes)
    : writer_(std::make_shared<Writer>(loop, Folder(std::move(id), piece_bytes))) {
  std::thread([writer = writer_] { writer->run(); }).detach();
}

void Archive::save(std::string record) {
  const std::lock_guard lock(writer_->mutex);
  writer_->waiting.record = std::move(record);
  writer_->changed.notify_all();
}

void Archive::append(std::string_view lines, Callback done) {
  const std::lock_guard lock(writer_->mutex);
  Batch& waiting = writer_->waiting;
  const bool drop = !done && waiting.lines.size() >= kMostWaitingBytes;
  const bool was_dropping = std::exchange(writer_->dropping, drop);
  if (!drop) waiting.lines += lines;
  if (drop && !was_dropping) waiting.lines += "hvdrun: lines are missing here: the disk was slow\n";
  if (done) waiting.done.push_back(std::move(done));
  writer_->changed.notify_all();
}

bool Archive::flush(std::chrono::seconds limit) {
  std::unique_lock lock(writer_->mutex);
  return writer_->changed.wait_for(lock, limit,
                                   [this] { return !writer_->busy && writer_->waiting.empty(); });
}

std::string Archive::problem() const {
  const std::lock_guard lock(writer_->mutex);
  return writer_->problem;
}

void Archive::on_problem(Callback callback) {
  const std::lock_guard lock(writer_->mutex);
  writer_->on_problem = std::move(callback);
}

}  // namespace hvd
