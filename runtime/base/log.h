// The runtime's log, in Horovod's format and under HOROVOD_LOG_LEVEL and HOROVOD_LOG_HIDE_TIME.
#pragma once

#include <source_location>
#include <string_view>

namespace hvd {

enum class LogLevel { trace, debug, info, warning, error, fatal };

void log(LogLevel level, std::string_view text,
         std::source_location where = std::source_location::current());

}  // namespace hvd
