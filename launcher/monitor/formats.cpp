#include "launcher/monitor/formats.h"

#include <algorithm>
#include <cmath>
#include <ctime>

#include "common/strings.h"
#include "common/text.h"

namespace hvd {

std::string clock_text(double time) {
  const auto whole = static_cast<std::time_t>(time);
  std::tm local{};
  char text[32];
  return {text, std::strftime(text, sizeof text, "%F %T", ::localtime_r(&whole, &local))};
}

std::string duration_text(double seconds) {
  if (seconds > 0 && seconds < 9.95) return cat(std::round(seconds * 10) / 10, 's');
  const int64_t total = std::llround(std::max(0.0, seconds));
  if (total < 60) return cat(total, 's');
  if (total < 3600) return cat(total / 60, 'm', total % 60, 's');
  if (total < 86400) return cat(total / 3600, 'h', total % 3600 / 60, 'm');
  return cat(total / 86400, 'd', total % 86400 / 3600, 'h');
}

std::string number_text(std::optional<double> value) {
  if (!value) return "-";
  const double scale = *value < 1 ? 100 : 10;
  return cat(std::round(*value * scale) / scale);
}

std::string percent_text(std::optional<double> share) {
  return share ? cat(std::lround(*share * 100), '%') : "-";
}

std::string bytes_text(std::optional<double> bytes) {
  if (!bytes) return "-";
  const double mebibytes = *bytes / (1 << 20);
  return mebibytes < 1024 ? cat(std::lround(mebibytes), 'M') : number_text(mebibytes / 1024) + 'G';
}

std::string one_line(const std::string& text, size_t max_bytes) {
  std::string line = join(split_words(text), " ");
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  if (line.size() <= max_bytes) return line;
  while (max_bytes > 0 && (line[max_bytes] & 0xc0) == 0x80) --max_bytes;  // Do not split UTF-8.
  return line.substr(0, max_bytes) + "...";
}

}  // namespace hvd
