// The launcher's own messages, on its standard error.
#pragma once

#include <functional>
#include <string>

#include "launcher/policy/outcome.h"

namespace hvd {

// Takes one of Horovod's level names, in any case. Below WARNING, progress shows; above it,
// warnings do not.
void set_log_level(const std::string& level);

void log_progress(const std::string& text);
void log_notice(const std::string& text);
void log_warning(const std::string& text);
// Errors show at every level.
void log_error(const std::string& text);
// Shows the outcome's report, if it has one that has not been shown.
void log_outcome(Outcome& outcome);

// Draws the line on a terminal, over the one before, until a message or an empty line replaces it.
// Returns false if standard error is no terminal.
bool show_progress_line(const std::string& line);

// `copy` also gets each line that is shown, until it is replaced.
void copy_log_to(std::function<void(std::string_view)> copy);

}  // namespace hvd
