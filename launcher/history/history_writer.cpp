#include "launcher/history/history_writer.h"

#include <fcntl.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>

#include "common/io.h"
#include "common/resource_limits.h"
#include "launcher/history/store.h"

namespace hvd {
namespace {

// Less output than this cannot take the store far over its limit.
constexpr size_t kPruneAfterBytes = size_t{1} << 20;
// The last record may be this much over twice the one before, for its report and last events.
constexpr size_t kSpareBytes = 8192;
constexpr std::chrono::milliseconds kRetryInterval{500};

struct Location {
  std::string directory;
  std::string folder;  // This is empty until the folder is made.
};

// Only the RecordThread uses this.
class RecordFile {
 public:
  explicit RecordFile(std::string id) : id_(std::move(id)) {}

  [[nodiscard]] const Location& location() const { return location_; }

  void save(const std::string& record, bool is_last) {
    if (location_.folder.empty()) {
      begin(record);
    } else if (!is_last || reserved_ == 0) {
      replace(record, ".new");
    } else {
      reserved_ = 0;
      return replace(record, ".reserve");
    }
    if (!is_last) reserve(2 * record.size() + kSpareBytes);
  }

 private:
  void begin(const std::string& record) {
    std::vector<std::string> reasons;
    for (const std::string& directory : store_directories()) {
      try {
        location_ = {directory, make_job_folder(directory, id_)};
        replace(record, ".new");
        return prune_store(directory, false);
      } catch (const Error& error) {
        reasons.emplace_back(error.what());
        ::rmdir(std::exchange(location_, {}).folder.c_str());
      }
    }
    fail(ErrorKind::system, join(reasons, "; "));
  }

  // The last record overwrites these bytes, so it needs no new space if the disk is full by then.
  void reserve(size_t bytes) {
    if (bytes <= reserved_) return;
    const std::string path = record_path(location_.folder) + ".reserve";
    const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (!file) return;
    reserved_ = std::max<size_t>(reserved_, 1);
    if (write_all(file.get(), std::string(bytes + kSpareBytes, ' ')))
      reserved_ = bytes + kSpareBytes;
  }

  // Renames a temporary file, so that no reader sees half a record.
  void replace(const std::string& record, const char* suffix) const {
    const std::string path = record_path(location_.folder);
    const std::string temporary = path + suffix;
    Fd file = open_file(temporary, O_WRONLY | O_CREAT, 0600);
    // NFS reports a full disk only on close.
    if (write_all(file.get(), record) &&
        ::ftruncate(file.get(), static_cast<off_t>(record.size())) == 0 &&
        ::close(file.release()) == 0 && std::rename(temporary.c_str(), path.c_str()) == 0) {
      return;
    }
    const int error = errno;
    ::unlink(temporary.c_str());
    fail(ErrorKind::system, "cannot write ", path, ": ", write_error_text(error));
  }

  std::string id_;
  Location location_;
  size_t reserved_ = 0;  // This is not zero once there is a reserve, however small.
};

// Only the LineWriter's thread uses this.
class SegmentedOutput {
 public:
  explicit SegmentedOutput(size_t segment_bytes) : segment_bytes_(segment_bytes) {}

  size_t write(const Location& location, std::string_view bytes) {
    if (!file_ || (written_ >= segment_bytes_ && at_line_end_)) begin_segment(location.folder);
    const ssize_t size = ::write(file_.get(), bytes.data(), bytes.size());
    if (size <= 0) {
      const std::string why = write_error_text(errno);
      fail(ErrorKind::system, "cannot write ", output_path(location.folder, segment_), ": ", why);
    }
    at_line_end_ = bytes[size - 1] == '\n' || bytes[size - 1] == '\r';
    const bool was_negligible = written_ < kPruneAfterBytes;
    written_ += size;
    if (was_negligible && written_ >= kPruneAfterBytes) prune_store(location.directory, true);
    return size;
  }

 private:
  void begin_segment(const std::string& folder) {
    file_ = open_file(output_path(folder, segment_ + 1), O_WRONLY | O_CREAT | O_APPEND, 0600);
    written_ = 0;
    if (++segment_ > 2) ::unlink(output_path(folder, segment_ - 2).c_str());
  }

  size_t segment_bytes_;
  Fd file_;
  int segment_ = -1;
  size_t written_ = 0;
  bool at_line_end_ = true;
};

}  // namespace

class HistoryWriter::RecordThread {
 public:
  RecordThread(std::string id, std::function<void(const std::string&)> on_problem)
      : file_(std::move(id)), on_problem_(std::move(on_problem)) {}

  [[noreturn]] void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      const auto is_new = [this] { return tried_ != wanted_; };
      if (problem_.empty()) {
        changed_.wait(lock, is_new);
      } else {
        changed_.wait_for(lock, kRetryInterval, is_new);
      }
      attempt(lock);
      changed_.notify_all();
    }
  }

  void save(std::string record, bool is_last) {
    const std::lock_guard lock(mutex_);
    record_ = std::make_shared<const std::string>(std::move(record));
    is_last_ = is_last;
    ++wanted_;
    changed_.notify_all();
  }

  std::string await(std::chrono::duration<double> timeout) {
    std::unique_lock lock(mutex_);
    const bool tried = changed_.wait_for(lock, timeout, [this] { return tried_ == wanted_; });
    return tried ? problem_ : "its disk does not answer";
  }

  // Throws while the folder cannot be made.
  Location location() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return tried_ > 0; });
    if (location_.folder.empty()) fail(ErrorKind::system, problem_);
    return location_;
  }

 private:
  void attempt(std::unique_lock<std::mutex>& lock) {
    const auto record = record_;
    const bool is_last = is_last_;
    const uint64_t number = wanted_;
    std::string problem;
    lock.unlock();
    try {
      file_.save(*record, is_last);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    lock.lock();
    location_ = file_.location();
    tried_ = number;
    problem_ = problem;
    if (!problem.empty() && on_problem_) std::exchange(on_problem_, nullptr)(problem);
  }

  RecordFile file_;
  std::function<void(const std::string&)> on_problem_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<const std::string> record_;
  bool is_last_ = false;
  uint64_t wanted_ = 0;  // This counts the records that were saved.
  uint64_t tried_ = 0;
  std::string problem_;  // Why the latest attempt failed.
  Location location_;
};

HistoryWriter::HistoryWriter(EventLoop& loop, std::string id, size_t segment_bytes,
                             LineWriter::SlowDisk policy,
                             const std::function<void(const std::string&)>& on_problem)
    : output_(loop, policy, on_problem) {
  record_thread_ =
      std::make_shared<RecordThread>(std::move(id), [&loop, on_problem](const auto& problem) {
        loop.post(std::bind_front(on_problem, problem));
      });
  make_thread([thread = record_thread_] { thread->run(); }).detach();
  output_.add([thread = record_thread_, segments = std::make_shared<SegmentedOutput>(
                                            segment_bytes)](std::string_view bytes) {
    return bytes.empty() ? 0 : segments->write(thread->location(), bytes);
  });
}

void HistoryWriter::save(std::string record, bool is_last) {
  record_thread_->save(std::move(record), is_last);
}

std::string HistoryWriter::await_record(std::chrono::duration<double> timeout) {
  return record_thread_->await(timeout);
}

}  // namespace hvd
