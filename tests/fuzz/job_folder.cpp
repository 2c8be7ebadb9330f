// What the commands read from a job's folder or its launcher and show, and credentials.
#include <sys/stat.h>

#include <algorithm>

#include "common/strings.h"
#include "daemon/credentials.h"
#include "launcher/history/json.h"
#include "launcher/history/log_reader.h"
#include "launcher/monitor/log_view.h"
#include "launcher/monitor/trace.h"
#include "launcher/monitor/watch_view.h"
#include "tests/fuzz/harness.h"

namespace hvd::fuzz {
namespace {

void series(const std::string& text) {
  const std::string once = Series(text).text();
  require(Series(once).text() == once, "this series changes when it is read and written:\n", once);
}

// A record or a launcher's status, an empty line, and a series.
void watch(const std::string& text) {
  const size_t gap = std::min(text.find("\n\n"), text.size());
  const WatchedJob job{.record = parse_record(text.substr(0, gap), "record"),
                       .live = parse_live_view(text.substr(0, gap)),
                       .series = Series(text.substr(std::min(gap + 2, text.size()))),
                       .last_output = split(text, '\n')};
  surely("the status", [&] { return status_text(job.record, job.live, false); });
  const size_t height = text.size() % 60;
  const std::vector<std::string> screen = watch_screen(job, text.size() % 200, height);
  require(screen.size() <= height, "the screen is too high");
  require(!contains(join(screen, ""), "\033"), "the screen has an escape");
}

void output(const std::string& bytes) {
  std::string shown;
  LogView view({.merges = true, .tail = 5}, [&](std::string_view text) { shown += text; });
  view.feed(bytes.substr(0, bytes.size() / 2));
  view.feed(bytes.substr(bytes.size() / 2));
  view.finish();
  require(std::ranges::count(shown, '\n') <= 5, "--tail shows too many lines");
  for (const std::string& line : split(bytes, '\n')) {
    require(rank_of(line).value_or(0) >= 0, "a rank is negative");
  }
}

// The launcher's answers, with empty lines between them. A script can write any record in them.
void trace(const std::string& text) {
  Trace gathered(4000, 2);
  for (size_t at = 0, end = 0; at < text.size(); at = end + 2) {
    end = std::min(text.find("\n\n", at), text.size());
    gathered.add(text.substr(at, end - at));
  }
  std::string file;
  gathered.write([&](std::string_view part) { file += part; });
  require(Json::accept(file), "the trace is no JSON:\n", file);
}

// No seed may hold a key, so this form takes a refusal for an answer.
void credentials(const std::string& bytes) {
  const std::string path = scratch_file("credentials", bytes);
  ::chmod(path.c_str(), 0600);
  try {
    read_credentials(path, Role::user);
  } catch (const Error& error) {
    require(contains(error.what(), path), "the error does not name the file: ", error.what());
  }
}

}  // namespace

Forms forms() {
  return {{"series", series},
          {"watch", watch},
          {"output", output},
          {"trace", trace},
          {"credentials", credentials}};
}

}  // namespace hvd::fuzz
