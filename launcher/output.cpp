#include "launcher/output.h"

#include <fcntl.h>

#include <filesystem>
#include <utility>

#include "common/error.h"
#include "common/io.h"
#include "common/open_files.h"
#include "common/strings.h"
#include "launcher/console.h"
#include "launcher/log.h"

namespace hvd {
namespace {

constexpr size_t kKeptErrorBytes = 4096;
constexpr size_t kReportedLines = 15;

void keep_end(std::string& end, std::string_view more) {
  end += more.substr(more.size() - std::min(more.size(), kKeptErrorBytes));
  if (end.size() > kKeptErrorBytes) end.erase(0, end.size() - kKeptErrorBytes);
}

}  // namespace

Output::Output(EventLoop& loop, const JobSpec::Output& options, Archive& archive,
               std::unique_ptr<Screen> screen, Callback on_closed)
    : loop_(loop),
      options_(options),
      archive_(archive),
      screen_(std::move(screen)),
      on_closed_(std::move(on_closed)) {}

void Output::begin_attempt(int ranks) {
  error_ends_.clear();
  open_files(ranks);
  if (!options_.ranks.empty() && options_.ranks.front() >= ranks) {
    log_warning(cat("no output will show: the job has no rank ", options_.ranks.front()));
  }
}

void Output::open_files(int ranks) {
  if (options_.directory.empty()) return;
  if (files_.empty()) digits_ = cat(ranks - 1).size();
  while (std::ssize(files_) < ranks) {
    const std::string number = cat(files_.size());
    const std::string padding(digits_ - std::min(digits_, number.size()), '0');
    const std::string folder = cat(options_.directory, "/rank.", padding, number);
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) fail(ErrorKind::system, "cannot create ", folder, ": ", error.message());
    const auto open = [&](const char* name) {
      Fd file = open_file(folder + name, O_WRONLY | O_CREAT | O_TRUNC);
      // A descriptor gets the lowest free number, so this leaves half of them to the hosts.
      if (std::cmp_greater_equal(file.get(), most_open_files() / 2)) file.reset();
      return std::make_shared<LogFile>(LogFile{folder + name, std::move(file)});
    };
    files_.push_back({open("/stdout"), open("/stderr")});
  }
}

void Output::write(Source source, int rank_now, std::string_view bytes, Callback done) {
  LineCutter& stream = streams_[source];
  if (source.is_stderr && !bytes.empty()) keep_end(error_ends_[source.worker], bytes);
  const std::string prefix = plain_prefix(source, options_.timestamps);
  const std::string lines = bytes.empty() ? stream.finish(prefix) : stream.feed(bytes, prefix);
  if (bytes.empty()) streams_.erase(source);
  if (source.rank < std::ssize(files_) && !lines.empty()) {
    write_log(files_[source.rank][source.is_stderr ? 1 : 0], lines);
  }
  // The console writes in order, so this also waits for the log file.
  auto after = [this, &loop = loop_, done = std::move(done)](int error) {
    loop.post([this, done, error] {
      if (error == EPIPE) {
        on_closed_();
      } else if (error != 0) {
        note_error(error, "the launcher's output");
      }
      done();
    });
  };
  const auto after_log_file = [after] { console::write(STDOUT_FILENO, "", after); };
  if (!screen_) return archive_.append(lines, after_log_file);
  if (!lines.empty()) archive_.append(lines);
  screen_->shows(rank_now) ? screen_->write(source, bytes, std::move(after)) : after_log_file();
}

void Output::write_log(const std::shared_ptr<LogFile>& file, const std::string& lines) {
  const auto after = [this, &loop = loop_, file](int error) {
    if (error != 0) loop.post([this, error] { note_error(error, options_.directory); });
  };
  file->held ? console::write(file->held.get(), lines, after)
             : console::append(file->path, lines, after);
}

std::vector<std::string> Output::last_errors(int worker) const {
  const auto found = error_ends_.find(worker);
  if (found == error_ends_.end()) return {};
  std::vector<std::string> lines;
  for (std::string line : split(found->second, '\n')) {
    // Of a progress bar, only what a terminal would show.
    line.erase(line.find_last_not_of('\r') + 1);
    line.erase(0, line.rfind('\r') + 1);
    if (!trim(line).empty()) lines.push_back(std::move(line));
  }
  if (lines.size() > kReportedLines) lines.erase(lines.begin(), lines.end() - kReportedLines);
  return lines;
}

void Output::note_error(int error, const std::string& where) {
  if (std::exchange(warned_, true)) return;
  log_warning(cat("cannot write to ", where, ": ", errno_text(error), "; the job goes on"));
}

}  // namespace hvd
