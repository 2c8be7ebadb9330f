#include "runtime/base/log.h"

#include <strings.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "common/text.h"
#include "runtime/base/settings.h"

namespace hvd {
namespace {

LogLevel min_level() {
  static constexpr std::array kNames{"trace", "debug", "info", "warning", "error", "fatal"};
  const char* text = std::getenv("HOROVOD_LOG_LEVEL");
  for (size_t i = 0; text != nullptr && i < kNames.size(); ++i) {
    if (::strcasecmp(text, kNames[i]) == 0) return static_cast<LogLevel>(i);
  }
  return LogLevel::warning;
}

std::string timestamp() {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  tm parts{};
  ::localtime_r(&now.tv_sec, &parts);
  char text[64];
  const size_t length = std::strftime(text, sizeof text, "%F %T", &parts);
  std::snprintf(text + length, sizeof text - length, ".%06ld: ", now.tv_nsec / 1000);
  return text;
}

}  // namespace

void log(LogLevel level, std::string_view text, std::source_location where) {
  static const LogLevel min = min_level();
  static const bool hide_time = environment_flag("HOROVOD_LOG_HIDE_TIME");
  if (level < min) return;
  std::string_view file = where.file_name();
  file.remove_prefix(file.rfind('/') + 1);
  const std::string line = cat('[', hide_time ? "" : timestamp(), "TDIWEF"[static_cast<int>(level)],
                               ' ', file, ':', where.line(), "] ", text, '\n');
  // A single write keeps the lines of several threads from mixing.
  [[maybe_unused]] const ssize_t written =
      ::write(level <= LogLevel::info ? STDOUT_FILENO : STDERR_FILENO, line.data(), line.size());
}

}  // namespace hvd
