#include "launcher/hosts/sync/progress.h"

#include <algorithm>
#include <cmath>

#include "common/strings.h"
#include "common/text.h"
#include "launcher/output/log.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kTick{100};
constexpr int kTicksPerLine = 100;
constexpr size_t kBarWidth = 20;

std::string size_text(uint64_t bytes) {
  auto size = static_cast<double>(bytes);
  for (const char* unit : {" B", " KiB", " MiB"}) {
    if (size < 1024) return cat(std::round(size * 10) / 10, unit);
    size /= 1024;
  }
  return cat(std::round(size * 10) / 10, " GiB");
}

}  // namespace

SyncProgress::~SyncProgress() {
  if (is_shown()) show_progress_line("");
}

void SyncProgress::add(uint64_t bytes) {
  total_ += bytes;
  if (hosts_++ == 0) show();
}

void SyncProgress::note_copied(const std::string& host, int files, uint64_t bytes) {
  copied_[cat(counted(files, "file"), " (", size_text(bytes), ')')].push_back(host);
}

void SyncProgress::finish() {
  if (is_shown()) show_progress_line("");
  for (const auto& [what, hosts] : std::exchange(copied_, {})) {
    log_notice(cat("copied ", what, " to ", some_of(hosts)));
  }
  timer_.cancel();
  hosts_ = ticks_ = 0;
  done_ = total_ = 0;
}

void SyncProgress::show() {
  const uint64_t percent = std::min(done_, total_) * 100 / total_;
  std::string bar(percent * kBarWidth / 100, '#');
  bar.resize(kBarWidth, '.');
  const std::string line = cat("copying to ", counted(hosts_, "host"), " [", bar, "] ", percent,
                               "% of ", size_text(total_));
  const bool may_draw = may_draw_();
  const bool is_drawn = show_progress_line(may_draw ? "hvdrun: " + line : "") && may_draw;
  if (++ticks_ % kTicksPerLine == 0 && !is_drawn) log_notice(line);
  timer_.start(kTick, [this] { show(); });
}

}  // namespace hvd
