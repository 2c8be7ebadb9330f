#include "launcher/history/history_writer.h"

#include <fcntl.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <optional>

#include "common/io.h"
#include "common/resource_limits.h"
#include "common/strings.h"
#include "launcher/history/store.h"

namespace hvd {
namespace {

// Less output than this cannot take the store far over its limit.
constexpr size_t kNegligibleBytes = size_t{1} << 20;
// What the last record may have beyond twice the one before: its report, and the last events.
constexpr size_t kSpareBytes = 8192;
constexpr std::chrono::milliseconds kRetryPause{500};

struct Place {
  std::string directory;
  std::string folder;  // Empty until it is made.
};

// Only the records' thread touches it.
class RecordFile {
 public:
  explicit RecordFile(std::string id) : id_(std::move(id)) {}

  [[nodiscard]] const Place& place() const { return place_; }

  void save(const std::string& record, bool is_last) {
    if (place_.folder.empty()) {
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
        place_ = {directory, make_job_folder(directory, id_)};
        replace(record, ".new");
        return prune_store(directory, false);
      } catch (const Error& error) {
        reasons.emplace_back(error.what());
        ::rmdir(std::exchange(place_, {}).folder.c_str());
      }
    }
    fail(ErrorKind::system, join(reasons, "; "));
  }

  // The last record is written over these bytes, so it needs none of a disk that is full by then.
  void reserve(size_t bytes) {
    if (bytes <= reserved_) return;
    const std::string path = record_path(place_.folder) + ".reserve";
    const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (!file) return;
    reserved_ = std::max<size_t>(reserved_, 1);
    if (write_all(file.get(), std::string(bytes + kSpareBytes, ' ')))
      reserved_ = bytes + kSpareBytes;
  }

  // By renaming a draft, so that no reader sees half of one.
  void replace(const std::string& record, const char* suffix) const {
    const std::string path = record_path(place_.folder);
    const std::string draft = path + suffix;
    Fd file = open_file(draft, O_WRONLY | O_CREAT, 0600);
    // NFS reports a full disk only on close.
    if (write_all(file.get(), record) &&
        ::ftruncate(file.get(), static_cast<off_t>(record.size())) == 0 &&
        ::close(file.release()) == 0 && std::rename(draft.c_str(), path.c_str()) == 0) {
      return;
    }
    const int error = errno;
    ::unlink(draft.c_str());
    fail(ErrorKind::system, "cannot write ", path, ": ", write_error_text(error));
  }

  std::string id_;
  Place place_;
  size_t reserved_ = 0;  // Not zero once there is a reserve, however small.
};

// Only the spool's thread touches it.
class OutputPieces {
 public:
  explicit OutputPieces(size_t piece_bytes) : piece_bytes_(piece_bytes) {}

  size_t write(const Place& place, std::string_view bytes) {
    if (!file_ || (written_ >= piece_bytes_ && at_line_end_)) begin_piece(place.folder);
    const ssize_t size = ::write(file_.get(), bytes.data(), bytes.size());
    if (size <= 0) {
      const std::string why = write_error_text(errno);
      fail(ErrorKind::system, "cannot write ", output_path(place.folder, piece_), ": ", why);
    }
    at_line_end_ = bytes[size - 1] == '\n' || bytes[size - 1] == '\r';
    const bool was_negligible = written_ < kNegligibleBytes;
    written_ += size;
    if (was_negligible && written_ >= kNegligibleBytes) prune_store(place.directory, true);
    return size;
  }

 private:
  void begin_piece(const std::string& folder) {
    file_ = open_file(output_path(folder, piece_ + 1), O_WRONLY | O_CREAT | O_APPEND, 0600);
    written_ = 0;
    if (++piece_ > 2) ::unlink(output_path(folder, piece_ - 2).c_str());
  }

  size_t piece_bytes_;
  Fd file_;
  int piece_ = -1;
  size_t written_ = 0;
  bool at_line_end_ = true;
};

}  // namespace

class HistoryWriter::Records {
 public:
  Records(std::string id, std::function<void(const std::string&)> on_problem)
      : file_(std::move(id)), on_problem_(std::move(on_problem)) {}

  [[noreturn]] void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      const auto is_new = [this] { return tried_ != wanted_; };
      if (problem_.empty()) {
        changed_.wait(lock, is_new);
      } else {
        changed_.wait_for(lock, kRetryPause, is_new);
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

  std::string await(std::chrono::duration<double> limit) {
    std::unique_lock lock(mutex_);
    const bool tried = changed_.wait_for(lock, limit, [this] { return tried_ == wanted_; });
    return tried ? problem_ : "its disk does not answer";
  }

  // Throws while the folder cannot be made.
  Place place() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return tried_ > 0; });
    if (place_.folder.empty()) fail(ErrorKind::system, problem_);
    return place_;
  }

 private:
  void attempt(std::unique_lock<std::mutex>& lock) {
    const auto [record, is_last, number] = std::tuple(record_, is_last_, wanted_);
    std::string problem;
    lock.unlock();
    try {
      file_.save(*record, is_last);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    lock.lock();
    place_ = file_.place();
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
  uint64_t wanted_ = 0;  // Counts the records.
  uint64_t tried_ = 0;
  std::string problem_;  // With the latest attempt.
  Place place_;
};

HistoryWriter::HistoryWriter(EventLoop& loop, std::string id, size_t piece_bytes,
                             LineWriter::Pace pace,
                             const std::function<void(const std::string&)>& on_problem)
    : records_(std::make_shared<Records>(std::move(id),
                                         [&loop, on_problem](const std::string& problem) {
                                           loop.post(std::bind_front(on_problem, problem));
                                         })),
      output_(loop, pace, on_problem) {
  make_thread([records = records_] { records->run(); }).detach();
  output_.add([records = records_,
               pieces = std::make_shared<OutputPieces>(piece_bytes)](std::string_view bytes) {
    return bytes.empty() ? 0 : pieces->write(records->place(), bytes);
  });
}

void HistoryWriter::save(std::string record, bool is_last) {
  records_->save(std::move(record), is_last);
}

std::string HistoryWriter::await_record(std::chrono::duration<double> limit) {
  return records_->await(limit);
}

}  // namespace hvd
