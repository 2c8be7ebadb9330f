// The launcher's own messages, on its standard error.
#pragma once

#include <string>

namespace hvd {

// One of Horovod's level names, in any case. Below WARNING, progress shows; above it, warnings
// do not.
void set_log_level(const std::string& level);

void log_progress(const std::string& text);
void log_notice(const std::string& text);
void log_warning(const std::string& text);
// Always shown.
void log_error(const std::string& text);

}  // namespace hvd
