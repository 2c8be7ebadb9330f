#include "cli/watch.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <regex>
#include <thread>

#include "common/error.h"
#include "common/io.h"
#include "common/strings.h"
#include "launcher/history/control_socket.h"
#include "launcher/history/json.h"
#include "launcher/monitor/watch_view.h"

namespace hvd {
namespace {

constexpr std::chrono::seconds kPeriod{2};
constexpr std::chrono::seconds kAnswerTimeout{5};
// A large job's series is long, and changes little in between.
constexpr int kRanksPerSeriesPeriod = 256;
constexpr off_t kTailBytes = 8192;

std::vector<std::string> last_output(const std::string& folder) {
  const std::vector<int> segments = output_segments(folder);
  if (segments.empty()) return {};
  const Fd file(::open(output_path(folder, segments.back()).c_str(), O_RDONLY | O_CLOEXEC));
  const bool is_cut = ::lseek(file.get(), -kTailBytes, SEEK_END) > 0;
  // Progress bars move the cursor, and only the last state of each is worth a line.
  static const std::regex escape("\033\\[[0-9;?]{0,16}[A-Za-z]");
  const std::string text = file ? read_some(file.get()).value_or("") : "";
  std::vector<std::string> lines = split(std::regex_replace(text, escape, ""), '\n');
  if (is_cut && !lines.empty()) lines.erase(lines.begin());
  for (std::string& line : lines) line = trim(line).substr(trim(line).rfind('\r') + 1);
  std::erase_if(lines,
                [](const std::string& line) { return line.empty() || line.ends_with(">:"); });
  return lines;
}

// The screen is drawn over the last, and stays when the command ends, however it does.
std::string drawing_of(const WatchedJob& job) {
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 2) {
    return join(watch_screen(job, 120, 50), "\n") + "\n\n";
  }
  // A line that wraps, as one of wide characters may, would scroll the screen.
  std::string text = "\033[H\033[?7l";
  for (const std::string& line : watch_screen(job, size.ws_col, size.ws_row - 1)) {
    text += cat("\033[K", line, '\n');
  }
  return text + "\033[J\033[?7h";
}

}  // namespace

void watch_job(StoredJob job, bool as_json) {
  WatchedJob watched;
  for (int turn = 0;; ++turn, std::this_thread::sleep_for(kPeriod)) {
    std::optional<std::string> json;
    if (is_active(job.record))
      json = ControlClient(job.record).ask(request::kLatestJson, kAnswerTimeout);
    job.record =
        json ? parse_record(*json, "the launcher's answer") : load_record(job.folder, Ranks::read);
    const bool is_last = !is_active(job.record) && !job.record.can_be_taken_over;
    std::string text;
    if (as_json) {
      text = Json::parse(json ? *json : status_text(job.record, std::nullopt, true)).dump() + '\n';
    } else {
      watched.record = job.record;
      watched.live = json ? parse_live_view(*json) : std::nullopt;
      if (is_last || turn % (1 + job.record.size / kRanksPerSeriesPeriod) == 0)
        watched.series = Series(read_series(job));
      watched.last_output = last_output(job.folder);
      text = drawing_of(watched);
    }
    if (!write_all(STDOUT_FILENO, text)) fail_errno("cannot write the output");
    if (is_last) return;
  }
}

}  // namespace hvd
