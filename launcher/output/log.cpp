#include "launcher/output/log.h"

#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <unistd.h>

#include "common/process.h"
#include "common/strings.h"
#include "launcher/output/console.h"

namespace hvd {
namespace {

std::function<void(std::string_view)> copy_line;
bool has_progress_line = false;

class ConsoleSink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    if (has_progress_line) show_progress_line("");
    console::write(STDERR_FILENO, std::string(line.data(), line.size()));
    if (copy_line) copy_line({line.data(), line.size()});
  }
  void flush_() override {}
};

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("hvdrun", std::make_shared<ConsoleSink>());
    made.set_pattern("%n: %v");
    made.set_level(spdlog::level::warn);
    return made;
  }();
  return instance;
}

void log(spdlog::level::level_enum level, const std::string& text) {
  logger().log(level, spdlog::string_view_t(text));
}

}  // namespace

void set_log_level(const std::string& level) {
  const std::string name = lower_case(level);
  if (name == "trace" || name == "debug" || name == "info") logger().set_level(spdlog::level::info);
  if (name == "error" || name == "fatal") logger().set_level(spdlog::level::err);
}

void log_progress(const std::string& text) {
  log(spdlog::level::info, text);
}

void log_notice(const std::string& text) {
  log(spdlog::level::warn, text);
}

void log_warning(const std::string& text) {
  log(spdlog::level::warn, "warning: " + text);
}

void log_error(const std::string& text) {
  log(spdlog::level::err, "error: " + text);
}

void log_outcome(Outcome& outcome) {
  if (std::exchange(outcome.logged, true)) return;
  if (!outcome.evidence.empty()) log(spdlog::level::err, outcome.evidence);
  if (!outcome.report.empty()) log_error(outcome.report);
}

bool show_progress_line(const std::string& line) {
  const bool was_shown = std::exchange(has_progress_line, false);
  if (::isatty(STDERR_FILENO) == 0 || value_of(current_environment(), "TERM") == "dumb")
    return false;
  has_progress_line = !line.empty() && logger().should_log(spdlog::level::warn);
  if (has_progress_line || was_shown) console::write(STDERR_FILENO, cat('\r', line, "\033[K"));
  return true;
}

void copy_log_to(std::function<void(std::string_view)> copy) {
  copy_line = std::move(copy);
}

}  // namespace hvd
