#include "launcher/output.h"

#include <fcntl.h>

#include <ctime>
#include <filesystem>

#include "common/error.h"
#include "common/io.h"
#include "launcher/console.h"
#include "launcher/log.h"

namespace hvd {
namespace {

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  char text[64];
  return {text, std::strftime(text, sizeof text, "%a %b %e %T %Y", ::localtime_r(&now, &local))};
}

}  // namespace

Output::Output(EventLoop& loop, const JobSpec::Output& options, int ranks, Callback on_closed)
    : loop_(loop), options_(options), on_closed_(std::move(on_closed)), streams_(ranks) {
  for (int rank = 0; rank < ranks && !options.directory.empty(); ++rank) {
    const std::string padding(cat(ranks - 1).size() - cat(rank).size(), '0');
    const std::string folder = cat(options.directory, "/rank.", padding, rank);
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) fail(ErrorKind::system, "cannot create ", folder, ": ", error.message());
    for (const int i : {0, 1}) {
      streams_[rank][i].file = std::make_shared<Fd>(
          open_file(folder + (i == 0 ? "/stdout" : "/stderr"), O_WRONLY | O_CREAT | O_TRUNC));
    }
  }
}

void Output::write(int rank, bool is_stderr, std::string_view bytes, Callback done) {
  Stream& stream = streams_.at(rank)[is_stderr ? 1 : 0];
  const std::string prefix = cat(options_.timestamps ? timestamp() : "", '[', rank,
                                 is_stderr ? "]<stderr>:" : "]<stdout>:");
  std::string lines =
      bytes.empty() ? stream.lines.finish(prefix) : stream.lines.feed(bytes, prefix);
  if (lines.empty()) return done();
  if (stream.file) {
    console::write(stream.file->get(), lines, [this, &loop = loop_, file = stream.file](int error) {
      if (error != 0) loop.post([this, error] { note_error(error, options_.directory); });
    });
  }
  const auto after = [this, &loop = loop_, done = std::move(done)](int error) {
    loop.post([this, done, error] {
      if (error == EPIPE) {
        on_closed_();
      } else if (error != 0) {
        note_error(error, "the launcher's output");
      }
      done();
    });
  };
  console::write(is_stderr ? STDERR_FILENO : STDOUT_FILENO, std::move(lines), after);
}

void Output::finish(int rank) {
  for (const bool is_stderr : {false, true}) write(rank, is_stderr, "", [] {});
}

void Output::note_error(int error, const std::string& where) {
  if (std::exchange(warned_, true)) return;
  log_warning(cat("cannot write to ", where, ": ", errno_text(error), "; the job goes on"));
}

}  // namespace hvd
