#include "launcher/history/history_writer.h"

#include <fcntl.h>

#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <filesystem>
#include <mutex>
#include <tuple>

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

// Stops the calling thread for good if another launcher has taken the job over. To fail instead
// would count as a disk that is full, and the agents would forget output that nobody has stored.
using Fence = std::function<void(const std::string& folder)>;

Fence make_fence(EventLoop& loop, int epoch, const Callback& on_superseded) {
  return [&loop, epoch, on_superseded](const std::string& folder) {
    if (!is_superseded(folder, epoch)) return;
    loop.post(on_superseded);
    for (;;) ::pause();
  };
}

// Renames a temporary file, so that no reader sees half of one.
void replace_file(const std::string& path, const std::string& bytes, const char* suffix) {
  const std::string temporary = path + suffix;
  Fd file = open_file(temporary, O_WRONLY | O_CREAT, 0600);
  // NFS reports a full disk only on close.
  if (write_all(file.get(), bytes) &&
      ::ftruncate(file.get(), static_cast<off_t>(bytes.size())) == 0 &&
      ::close(file.release()) == 0 && std::rename(temporary.c_str(), path.c_str()) == 0) {
    return;
  }
  const int error = errno;
  ::unlink(temporary.c_str());
  fail(ErrorKind::system, "cannot write ", path, ": ", write_error_text(error));
}

// Only the RecordThread uses this.
class RecordFile {
 public:
  RecordFile(const HistoryWriter::Options& options, Fence fence)
      : id_(options.id),
        epoch_(options.epoch),
        fence_(std::move(fence)),
        location_{std::filesystem::path(options.folder).parent_path(), options.folder} {}

  [[nodiscard]] const Location& location() const { return location_; }

  void save(const std::string& record, bool is_last) {
    if (!location_.folder.empty()) fence_(location_.folder);
    if (is_last && (has_state_ || epoch_ > 1)) clear_launcher_states(location_.folder);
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

  void save_state(const std::string& state) {
    fence_(location_.folder);
    has_state_ = true;
    replace_file(launcher_path(location_.folder, epoch_), state, ".new");
  }

  void save_series(const std::string& series) {
    if (location_.folder.empty()) return;
    fence_(location_.folder);
    try {
      replace_file(series_path(location_.folder), series, ".new");
    } catch (const Error&) {
      return;  // The last one stays, and the record may still fit on the disk.
    }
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

  void replace(const std::string& record, const char* suffix) const {
    replace_file(record_path(location_.folder), record, suffix);
  }

  std::string id_;
  int epoch_;
  Fence fence_;
  bool has_state_ = false;
  Location location_;
  size_t reserved_ = 0;  // This is not zero once there is a reserve, however small.
};

// Only the LineWriter's thread uses this.
class SegmentedOutput {
 public:
  SegmentedOutput(const HistoryWriter::Options& options, Fence fence)
      : segment_bytes_(options.segment_bytes),
        resumes_(options.epoch > 1),
        fence_(std::move(fence)) {}

  size_t write(const Location& location, std::string_view bytes) {
    fence_(location.folder);
    if (resumes_) open_last_segment(location.folder);
    if (!file_ || (written_ >= segment_bytes_ && at_line_end_)) begin_segment(location.folder);
    const ssize_t size = ::write(file_.get(), bytes.data(), bytes.size());
    if (size <= 0) {
      const std::string why = write_error_text(errno);
      fail(ErrorKind::system, "cannot write ", output_path(location.folder, segment_), ": ", why);
    }
    if (at_line_end_) extend_index(location.folder);
    at_line_end_ = bytes[size - 1] == '\n' || bytes[size - 1] == '\r';
    const bool was_negligible = written_ < kPruneAfterBytes;
    written_ += size;
    if (was_negligible && written_ >= kPruneAfterBytes) prune_store(location.directory, true);
    return size;
  }

 private:
  // A line that is missing from the index only makes `logs --since` begin later.
  void extend_index(const std::string& folder) {
    const double now = wall_time();
    if (std::abs(now - indexed_at_) < kIndexSeconds) return;
    const Fd index(::open(index_path(folder, segment_).c_str(),
                          O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    const auto milliseconds = std::llround(now * 1000);
    if (index && write_all(index.get(), cat(milliseconds, ' ', written_, '\n'))) indexed_at_ = now;
  }

  void open_last_segment(const std::string& folder) {
    if (const std::vector<int> segments = output_segments(folder); !segments.empty()) {
      segment_ = segments.back();
      file_ = open_file(output_path(folder, segment_), O_RDWR | O_APPEND);
      written_ = std::max<off_t>(::lseek(file_.get(), 0, SEEK_END), 0);
      char last = '\n';
      std::ignore = ::pread(file_.get(), &last, 1, static_cast<off_t>(written_) - 1);
      if (last != '\n') write_all(file_.get(), "\n");
    }
    resumes_ = false;
  }

  void begin_segment(const std::string& folder) {
    file_ = open_file(output_path(folder, segment_ + 1), O_WRONLY | O_CREAT | O_APPEND, 0600);
    written_ = 0;
    indexed_at_ = 0;
    if (++segment_ <= 2) return;
    ::unlink(output_path(folder, segment_ - 2).c_str());
    ::unlink(index_path(folder, segment_ - 2).c_str());
  }

  size_t segment_bytes_;
  bool resumes_;
  Fence fence_;
  Fd file_;
  int segment_ = -1;
  size_t written_ = 0;
  double indexed_at_ = 0;
  bool at_line_end_ = true;
};

}  // namespace

class HistoryWriter::RecordThread {
 public:
  RecordThread(RecordFile file, std::function<void(const std::string&)> on_problem)
      : file_(std::move(file)), on_problem_(std::move(on_problem)) {}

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

  void save_state(std::string state) {
    const std::lock_guard lock(mutex_);
    state_ = std::make_shared<const std::string>(std::move(state));
    ++wanted_;
    changed_.notify_all();
  }

  void stage_series(std::string series) {
    const std::lock_guard lock(mutex_);
    series_ = std::move(series);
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
    const auto state = is_last ? nullptr : state_;
    const std::string series = std::exchange(series_, "");
    const uint64_t number = wanted_;
    std::string problem;
    lock.unlock();
    try {
      if (!series.empty()) file_.save_series(series);
      if (record) file_.save(*record, is_last);
      if (state) file_.save_state(*state);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    lock.lock();
    if (problem.empty() && record_ == record) record_.reset();
    if (problem.empty() && state_ == state) state_.reset();
    location_ = file_.location();
    tried_ = number;
    problem_ = problem;
    if (!problem.empty() && on_problem_) std::exchange(on_problem_, nullptr)(problem);
  }

  RecordFile file_;
  std::function<void(const std::string&)> on_problem_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<const std::string> record_;  // These two are null once they are written.
  std::shared_ptr<const std::string> state_;
  std::string series_;
  bool is_last_ = false;
  uint64_t wanted_ = 0;  // This counts the calls of save() and save_state().
  uint64_t tried_ = 0;
  std::string problem_;  // Why the latest attempt failed.
  Location location_;
};

HistoryWriter::HistoryWriter(EventLoop& loop, const Options& options,
                             const std::function<void(const std::string&)>& on_problem,
                             const Callback& on_superseded)
    : output_(loop, options.policy, on_problem) {
  const Fence fence = make_fence(loop, options.epoch, on_superseded);
  record_thread_ = std::make_shared<RecordThread>(RecordFile(options, fence),
                                                  [&loop, on_problem](const auto& problem) {
                                                    loop.post(std::bind_front(on_problem, problem));
                                                  });
  make_thread([thread = record_thread_] { thread->run(); }).detach();
  output_.add([thread = record_thread_, segments = std::make_shared<SegmentedOutput>(
                                            options, fence)](std::string_view bytes) {
    return bytes.empty() ? 0 : segments->write(thread->location(), bytes);
  });
}

void HistoryWriter::save(std::string record, bool is_last) {
  record_thread_->save(std::move(record), is_last);
}

void HistoryWriter::save_state(std::string state) {
  record_thread_->save_state(std::move(state));
}

void HistoryWriter::stage_series(std::string series) {
  record_thread_->stage_series(std::move(series));
}

std::string HistoryWriter::await_record(std::chrono::duration<double> timeout) {
  return record_thread_->await(timeout);
}

}  // namespace hvd
